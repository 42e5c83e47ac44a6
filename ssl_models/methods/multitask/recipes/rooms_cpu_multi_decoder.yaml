tasks:
  segmentation: {classes: 13, ignore: 255}
  depth: {scale: 1e-4, weight: 10}
  normals: {weight: 2}
  edges: {ignore: 255, weight: 10}
architecture: multi_decoder
image_size: [96, 128]
zoom_range: [1, 1.2]
backbone: resnet18
pretrained: true
decoder_width: 64
learning_rate: 1e-3
warmup_epochs: 1
epochs: 24
