# A narrow PGT from random weights, for a CPU. It suits a few hundred small photos of rooms, and is
# an example of declaring one's own tasks.
tasks:
  segmentation: {classes: 13, ignore: 255, weight: 2}
  depth: {scale: 1e-4, weight: 4}
  normals: {weight: 1}
  edges: {ignore: 255, weight: 5}
architecture: pgt
image_size: [96, 128]
zoom_range: [1, 1.2]
backbone: swin_narrow
drop_path: 0.1
head: base
learning_rate: 2e-3
warmup_epochs: 1
epochs: 12
