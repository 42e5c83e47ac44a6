# The authors' recipe, for VCDB's features and vcdb.pickle. They used 8 GPUs of one machine with 64 pairs each. There
# their --use-adasum averages the gradients and multiplies the learning rate of 1e-5 by 8.
feedforward_width: 2048
identity_start: false
negatives: 16
max_frames: 300
loss: circle_reference
temperature: 1
bank_size: 4096
key_momentum: 0
batch_size: 512
max_batch_per_device: 64
epochs: 40
learning_rate: 8e-5
gradient_compression: fp16
holdout_share: 0
