"""The work of predict_multitask.py."""
