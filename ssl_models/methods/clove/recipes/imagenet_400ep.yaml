# The published 400-epoch recipe (Silva, Pedrini and Ramírez Rivera 2023), for ImageNet-1k given as --data.
backbone: resnet50
epochs: 400
batch_size: 2048
max_batch_per_device: 256
optimizer: lars
base_learning_rate: 1.0
weight_decay: 2.0e-5
warmup_epochs: 5
global_crop_area: [0.2, 1.0]
holdout_share: 0  # Train on every image; give the validation set as --eval-data.
