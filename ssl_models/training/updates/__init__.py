"""From a micro-batch to updated weights, on any number of processes."""
