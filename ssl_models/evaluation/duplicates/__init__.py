"""Finding copies among embedded images, and the groups that find_duplicates.py reports for images and videos."""
