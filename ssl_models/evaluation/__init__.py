"""Scoring a backbone on labelled images, embedding images with it, and finding the copies among them."""
