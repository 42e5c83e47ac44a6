# A plain Swin with a decoder for each task, trained on NYUD-v2 as PGT is. No such recipe is published.
dataset: nyud
architecture: multi_decoder
backbone: swin_t
pretrained: true
seed: 42
batch_size: 8
epochs: 500
learning_rate: 1e-4
schedule: cosine
warmup_epochs: 5
eval_every_epochs: 10
