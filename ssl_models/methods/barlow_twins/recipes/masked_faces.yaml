# The masked-face recipe of Younis and Bertè. --data holds train/ and val/, with a folder for each person.
# They start from VGGFace2's weights: add --weights resnet50_ft_weight.pkl.
pairs: one_per_identity
augment: false
backbone: vggface2_resnet50
image_size: 244
preprocessing: masked_faces
projector_widths: [2048, 4096, 8192]
epochs: 1000
batch_size: 256
max_batch_per_device: 128
freeze_batch_norm: false  # A recipe that says how to treat trained weights keeps its optimizer with --weights.
optimizer: lars
base_learning_rate: 0.2
bias_learning_rate: 0.0048
weight_decay: 1.0e-6
warmup_epochs: 10
