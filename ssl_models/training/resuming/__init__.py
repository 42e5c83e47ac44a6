"""Whether a command continues an earlier run, and from where."""
