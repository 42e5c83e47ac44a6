# A linear probe that trains with augmentation, as evaluate_backbone.py --protocol linear does.
epochs: 100
learning_rate: 1.0e-3
backbone_learning_rate: 0
batch_size: 256
balance: 0
refit_head: false
