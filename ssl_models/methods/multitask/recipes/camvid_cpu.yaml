# ImageNet's ResNet-18 on the 11 classes of CamVid at 120x160 pixels, for a CPU. Class weights and the Dice term make
# it learn the rare classes. For other data, give your own --tasks.
tasks:
  segmentation: {table: camvid, class_weights: true, dice: 1}
backbone: resnet18
pretrained: true
decoder_width: 64
image_size: [128, 160]
zoom_range: [1, 1.5]
learning_rate: 2e-3
warmup_epochs: 1
epochs: 30
