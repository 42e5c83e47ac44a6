# solo-learn's recipe for CIFAR-10 (da Costa et al. 2022), for a GPU. It multiplies the loss by 0.1, with a learning rate
# of 0.3 and a weight decay of 1e-4. The values here give the same updates without that factor.
data: uoft-cs/cifar10
backbone: resnet18
small_stem: true
output_stride: 8
image_size: 32
canvas_size: 32
crop_area: [0.08, 1.0]
blur_probabilities: [0, 0]
projector_widths: [2048, 2048, 2048]
batch_size: 256
epochs: 1000
warmup_epochs: 10
optimizer: lars
base_learning_rate: 0.03
bias_learning_rate: 0.03
weight_decay: 1e-3
lars_trust: 0.02
lars_clip: true
eval_batch_size: 512
