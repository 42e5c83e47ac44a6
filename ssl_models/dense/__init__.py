"""Tasks with a label for each pixel: their labels, classes, scores and predictions."""
