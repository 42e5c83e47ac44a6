"""The work of find_duplicates.py for images."""
