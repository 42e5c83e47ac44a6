"""The work of evaluate_multitask and predict_multitask."""
