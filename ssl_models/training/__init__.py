"""The mechanics of a run, which no method needs to repeat."""
