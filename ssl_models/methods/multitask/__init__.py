"""Multi-task dense prediction: the multi-decoder, PGT and TIT."""
