# The linear probe of Zbontar et al. 2021, section 3.1. Its learning rate is tuned for a self-supervised ResNet-50.
optimizer: sgd
epochs: 100
learning_rate: 0.3
backbone_learning_rate: 0
weight_decay: 1.0e-6
crop: centre
crop_area: [0.08, 1.0]
warmup_epochs: 0
validation_share: 0
batch_size: 256
balance: 0
refit_head: false
