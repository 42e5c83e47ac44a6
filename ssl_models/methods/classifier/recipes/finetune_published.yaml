# Fine-tuning on 1% of ImageNet's labels (Zbontar et al. 2021, section 3.1). It is tuned for a self-supervised
# ResNet-50, and ruins a ViT.
optimizer: sgd
epochs: 20
learning_rate: 0.5
backbone_learning_rate: 0.005
trained_blocks: all
freeze_batch_norm: false
crop: centre
crop_area: [0.08, 1.0]
warmup_epochs: 0
validation_share: 0
batch_size: 256
balance: 0
refit_head: false
