"""A linear probe on a backbone's feature map."""
