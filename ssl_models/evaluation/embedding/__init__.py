"""The work of embed_images.py, and the folder that it writes."""
