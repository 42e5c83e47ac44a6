"""Deciding which videos are copies of which, and where."""
