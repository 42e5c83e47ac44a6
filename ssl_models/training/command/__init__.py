"""Running a script, from its command line or from Python, and ending it."""
