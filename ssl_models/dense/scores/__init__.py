"""Scores and pictures of predicted maps."""
