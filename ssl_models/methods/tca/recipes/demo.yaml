# What runs without --data: clips of handwritten digits, in which some shots mean nothing.
data: builtin:clips
heads: 4
feedforward_width: 256
negatives: 4
loss: infonce
