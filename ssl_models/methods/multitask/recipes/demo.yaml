# What runs without --data: a narrow Swin on drawn balls, boxes and cones.
data: builtin:shapes
tasks:
  segmentation: {classes: 5}
  depth:
  normals: {weight: 3}
  edges: {weight: 10, tolerance: 0.02}
  saliency:
backbone: swin_narrow
pretrained: false
drop_path: 0
image_size: 64
zoom_range: [1, 1.2]
colour_probability: 0  # The shapes differ in colour.
learning_rate: 2e-3
warmup_epochs: 0.5
epochs: 4
eval_batch_size: 16
