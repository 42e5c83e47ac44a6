"""Scores that show whether a backbone is learning."""
