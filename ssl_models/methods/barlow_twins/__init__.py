"""Barlow Twins (Zbontar et al. 2021), on augmented views and on pairs of one identity."""
