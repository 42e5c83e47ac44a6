"""The parts of a multi-task network.

Maps are channels-last: (N, H, W, C). Where they differ between the T tasks, N is T * B, with one task's B images after
another's. The names of the modules' attributes are those of the authors' checkpoints.
"""
