"""Weights for other libraries, each with its settings and a snippet that proves them."""
