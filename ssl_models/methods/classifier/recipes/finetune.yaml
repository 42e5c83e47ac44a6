# Fine-tuning of the whole backbone, as evaluate_backbone.py --protocol finetune does.
epochs: 20
learning_rate: 1.0e-3
backbone_learning_rate: 5.0e-5
trained_blocks: all
batch_size: 256
balance: 0
refit_head: false
