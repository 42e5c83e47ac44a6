"""The work of evaluate_multitask.py."""
