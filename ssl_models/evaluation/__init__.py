"""Scores of a backbone: during training, by evaluate_backbone's protocols, and its embeddings."""
