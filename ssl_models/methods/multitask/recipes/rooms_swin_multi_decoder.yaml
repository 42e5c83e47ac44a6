# A decoder for each task on ImageNet's Swin-T, in a few hundred steps on a CPU. It suits a few hundred small photos of rooms.
tasks:
  segmentation: {classes: 13, ignore: 255, weight: 2, class_weights: true}
  depth: {scale: 1e-4, weight: 4}
  normals: {weight: 1}
  edges: {ignore: 255, weight: 5}
architecture: multi_decoder
image_size: [96, 128]
zoom_range: [1, 1.2]
weights: microsoft/swin-tiny-patch4-window7-224
drop_path: 0.1
head: base
batch_size: 4
learning_rate: 2e-3
backbone_learning_rate: 1.5e-4
warmup_epochs: 0.3
epochs: 4
eval_every_epochs: 4
