tasks:
  segmentation: {classes: 13, ignore: 255}
  depth: {scale: 1e-4, weight: 10}
  normals: {weight: 2}
  edges: {ignore: 255, weight: 10}
architecture: pgt
image_size: [96, 128]
zoom_range: [1, 1.2]
backbone: swin_narrow
drop_path: 0.1
learning_rate: 1e-3
warmup_epochs: 1
epochs: 15
