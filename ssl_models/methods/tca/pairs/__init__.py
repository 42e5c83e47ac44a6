"""The pairs that TCA trains on: which videos are held out, how a batch is drawn, and how it is read."""
