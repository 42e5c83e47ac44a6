"""Weights on disk: writing, loading and starting from them."""
