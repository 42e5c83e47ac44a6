# 32-pixel images on a laptop: the network of cifar10_cpu, trained by Muon and without local crops.
data: uoft-cs/cifar10
weights: null
backbone: resnet10_narrow
image_size: 32
canvas_size: 32
local_crops: 0
global_crop_area: [0.4, 1.0]
blur_probabilities: [0, 0, 0]
projector_width: 512
embedding_size: 128
batch_size: 64
epochs: 2
optimizer: muon
eval_every_steps: 0
