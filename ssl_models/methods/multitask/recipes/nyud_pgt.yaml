# The published PGT recipe for NYUD-v2. Its authors used four GPUs.
dataset: nyud
architecture: pgt
backbone: swin_t
pretrained: true
seed: 42
batch_size: 8
epochs: 500
learning_rate: 1e-4
schedule: cosine
warmup_epochs: 5
eval_every_epochs: 10
