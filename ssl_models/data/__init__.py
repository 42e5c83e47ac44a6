"""From files to batches of views on the training device."""
