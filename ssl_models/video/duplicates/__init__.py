"""Which stored videos are copies of which. Their features propose pairs, and their files decide."""
