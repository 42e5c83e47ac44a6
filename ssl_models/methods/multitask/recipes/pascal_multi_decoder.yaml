# A plain Swin with a decoder for each task, trained on PASCAL-Context as PGT is. No such recipe is published.
dataset: pascalcontext
architecture: multi_decoder
backbone: swin_t
pretrained: true
seed: 42
batch_size: 8
epochs: 300
learning_rate: 1e-4
schedule: cosine
warmup_epochs: 5
eval_every_epochs: 10
