# A small transformer and few negatives, for some thousands of short clips on a CPU.
feedforward_width: 512
negatives: 6
epochs: 10
