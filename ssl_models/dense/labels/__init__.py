"""Which label belongs to which image, and its values."""
