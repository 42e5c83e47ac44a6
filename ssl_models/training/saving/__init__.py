"""The checkpoints and the weights that a run writes."""
