# Fine-tuning on 1% of ImageNet's labels (Zbontar et al. 2021, section 3.1). It is tuned for a self-supervised
# ResNet-50, and ruins a ViT.
protocol: finetune
crop: centre
optimizer: sgd
epochs: 20
base_learning_rate: 0.5
backbone_learning_rate: 0.005
weight_decay: 0
crop_area: [0.08, 1.0]
