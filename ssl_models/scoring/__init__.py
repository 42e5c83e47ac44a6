"""Scoring and using a trained backbone: the protocols of evaluate_backbone, and embed_images."""
