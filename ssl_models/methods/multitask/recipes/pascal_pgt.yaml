# The published PGT recipe for PASCAL-Context. Its authors used four GPUs.
dataset: pascalcontext
architecture: pgt
backbone: swin_t
pretrained: true
seed: 42
batch_size: 8
epochs: 300
learning_rate: 1e-4
schedule: cosine
warmup_epochs: 5
eval_every_epochs: 10
