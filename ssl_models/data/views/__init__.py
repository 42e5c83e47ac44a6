"""From a batch to its augmented views, on the device."""
