"""Trained weights of any kind as a network for inference. It imports neither accelerate nor datasets."""

from os import PathLike
from typing import Any

from ssl_models.data.views.own_loop import Preprocess
from ssl_models.methods.multitask.loading import build_network
from ssl_models.methods.tca.loading import build_encoder
from ssl_models.weights.classifiers import build_classifier
from ssl_models.weights.loading import build_backbone
from ssl_models.weights.start import read_described


def load(path: str | PathLike[str]) -> Any:
    """Return a trained network, a `torch.nn.Module`, on the CPU and in eval mode.

    An image backbone maps normalised images (B, C, H, W) to pooled features (B, D), and its `forward_features` gives
    the feature map. Its `preprocess` turns a Pillow image or a file into one such image.

    A classifier maps such images to logits (B, K), in the order of its `classes`. It has a `preprocess` too, and its
    `probabilities` takes the same input.

    A multi-task network maps normalised images of any size to `{task: (B, K, H, W)}`, and also has a `preprocess`.

    A video encoder maps frame features (B, T, C) and lengths (B,) to unit vectors (B, D), and its `encode_frames` gives
    one for each frame.

    Args:
        path: A run's folder, its `backbone/` folder, a checkpoint folder, the `model.safetensors` in any of them,
            or the Hub id of an uploaded `backbone/`: "owner/name" or "owner/name@revision". Also an export, a timm
            name, and a folder or Hub id of timm's, or of transformers' DINOv2, ViT, Swin, ResNet or ConvNeXt.

    Raises:
        UserError: The path holds no weights that this release can read.
    """
    file, tensors, metadata = read_described(path)
    if metadata.kind == "video":
        return build_encoder(file, tensors, metadata)
    if metadata.kind == "multitask":
        return build_network(file, tensors, metadata)
    build = build_classifier if metadata.kind == "classifier" else build_backbone
    network = build(file, tensors, metadata)
    network.preprocess = Preprocess(metadata.preprocessing)
    return network
