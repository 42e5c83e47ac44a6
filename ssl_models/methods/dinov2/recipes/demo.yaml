# What runs without --data: a tiny ViT on the handwritten digits that come with scikit-learn.
data: builtin:digits
backbone: vit_narrow_patch8
image_size: 32
canvas_size: 32
global_crop_area: [0.6, 1.0]
local_crops: 2
local_crop_size: 24
local_crop_area: [0.4, 0.7]
flip_probability: 0  # A mirrored digit is another shape.
jitter_probability: 0
blur_probabilities: [0, 0, 0]
solarize_probability: 0
head_width: 256
bottleneck_width: 64
teacher_temperature: [0.04, 0.04]
batch_size: 64
epochs: 12
warmup_epochs: 1
base_learning_rate: 4e-3
