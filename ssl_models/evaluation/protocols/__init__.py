"""The protocols of evaluate_backbone.py."""
