# 32-pixel images on a laptop: a narrow ResNet with a 4x4 map.
data: uoft-cs/cifar10
backbone: resnet10_narrow
small_stem: true
output_stride: 8
image_size: 32
canvas_size: 32
local_crop_size: 16
blur_probabilities: [0, 0, 0]
projector_width: 1024
batch_size: 128
epochs: 8
warmup_epochs: 1
base_learning_rate: 4
eval_every_steps: 0
