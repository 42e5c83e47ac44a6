"""Embedding, ranking and scoring videos."""
