"""Distillation: any backbone learns a frozen teacher's features on unlabelled images."""
