# The defaults of the later fork, for one process. For each further one it adds 128 pairs and 1e-5 to the learning rate.
feedforward_width: 4096
identity_start: false
negatives: 16
max_frames: 64
loss: circle_reference
temperature: 0.07
bank_size: 65536
key_momentum: 0.999
batch_size: 128
epochs: 101
learning_rate: 1e-5
holdout_share: 0
