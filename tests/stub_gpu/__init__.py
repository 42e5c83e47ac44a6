"""Runs torch's real CUDA backend on a machine with no GPU. See docs/contributing.md."""
