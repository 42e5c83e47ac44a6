"""The work of check_data.py for images."""
