# What runs without --data: a small network learns scikit-learn's handwritten digits from random weights.
data: builtin:digits
weights: null
backbone: resnet10_narrow
image_size: 32
canvas_size: 32
crop_area: [0.7, 1.0]
flip_probability: 0  # A mirrored digit is another shape.
epochs: 8
