"""Images with a map for each task: where they come from, and how they reach the network."""
