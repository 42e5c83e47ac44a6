"""Backbones by name, and one interface to their features."""
