"""From an index to the images to learn from and those to score on."""
