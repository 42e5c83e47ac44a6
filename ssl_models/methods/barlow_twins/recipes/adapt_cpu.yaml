# Adapts DINOv2 to small images on two cores: add --data.
weights: facebook/dinov2-small
image_size: 56
crop_area: [0.3, 1.0]
blur_probabilities: [0, 0]
solarize_probability: 0
projector_widths: [1024, 1024]
base_learning_rate: 4e-3
batch_size: 64
max_steps: 220
knn_bank_size: 4000
eval_every_steps: 0
validate_every_epochs: 0
