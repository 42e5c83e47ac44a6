"""DINOv2 (Oquab et al. 2024): a ViT learns from its own moving average, by DINO, iBOT and KoLeo."""
