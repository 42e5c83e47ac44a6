"""Which videos are related, and the training batches that follow from it."""
