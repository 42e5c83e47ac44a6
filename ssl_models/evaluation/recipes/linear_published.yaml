# The linear probe of Zbontar et al. 2021, section 3.1. Its learning rate is tuned for a self-supervised ResNet-50.
protocol: linear
crop: centre
optimizer: sgd
epochs: 100
base_learning_rate: 0.3
weight_decay: 1.0e-6
crop_area: [0.08, 1.0]
