"""From what `--data` names to its index."""
