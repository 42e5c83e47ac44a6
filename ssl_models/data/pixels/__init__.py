"""From stored values to a network's input channels."""
