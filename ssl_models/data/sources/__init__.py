"""From what `--data` names to its index and its splits. `opening.py` runs the steps in order."""
