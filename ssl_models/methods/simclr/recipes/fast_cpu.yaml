# 32-pixel images on a laptop: a narrow ResNet from random weights, for about a minute on two cores.
data: uoft-cs/cifar10
weights: null
backbone: resnet10_narrow
output_stride: 32
image_size: 32
canvas_size: 32
crop_area: [0.3, 1.0]
greyscale_probability: 0.3
blur_probabilities: [0, 0]
solarize_probability: 0
projector_width: 512
batch_size: 128
epochs: 2
optimizer: muon
eval_every_steps: 0
