"""The parts of a multi-task network. Maps are channels-last: (N, H, W, C)."""
