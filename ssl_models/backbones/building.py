"""Builds a backbone, mostly with timm, and finds the image size and the stride to build it for."""

from dataclasses import replace
from typing import Any

import timm
import torch
from torch import nn

from ssl_models.backbones.own_module import copy_of_module
from ssl_models.backbones.spec import DOUBLE_WIDTH, FULLY_DILATED, NORM_EPS, VGGFACE2, BackboneSpec, check_name
from ssl_models.backbones.stems import (
    make_stem_small,
    stem_convolution,
    stem_stride,
)
from ssl_models.backbones.transformers_network import build_network
from ssl_models.core.errors import UserError

DENSE_CELLS = 5
"""The cells along a side of the map that a dense loss needs. A narrower map leaves it too few to tell apart."""
_STRIDES = (32, 16, 8)
"""Those that timm's ResNets and ConvNeXts offer with their stock stem."""
_TRIAL_SIZE = 256
"""The side of the image on which a stride is measured."""


def create_backbone(spec: BackboneSpec, drop_path: float = 0.0) -> Any:
    """Return a network without a classifier, with fresh weights. A module of the user's own keeps those that it has.

    `drop_path` is the probability with which training skips the last block. Earlier blocks get less.
    """
    check_name(spec.name)
    backbone = _create_in_timm(spec, drop_path) if spec.is_built_by_timm else _create_as_it_is(spec, drop_path)
    # The adapters read these three, which cannot be told from the layers.
    backbone.form_name = spec.name
    backbone.input_channels = spec.channels
    backbone.has_small_stem = spec.small_stem

    norm_eps = spec.model_args.get(NORM_EPS)
    if norm_eps:
        _set_layer_norm_eps(backbone, norm_eps)
    if spec.name == FULLY_DILATED:
        _dilate_whole_last_stage(backbone)
    if spec.name == DOUBLE_WIDTH:
        backbone.conv1 = stem_convolution(spec.channels, 128, kernel_size=7, stride=2, bias=False)
    if spec.name == VGGFACE2:
        _give_vggface2_form(backbone)
    if spec.small_stem:
        make_stem_small(backbone)
    return backbone


def fit_size(spec: BackboneSpec, image_size: int) -> BackboneSpec:
    """Return `spec` with `image_size` if its architecture is built for one size, and otherwise with none."""
    check_name(spec.name)
    if not spec.is_built_by_timm:
        return spec
    architecture, _ = spec.timm_arguments()
    published = timm.get_pretrained_cfg(architecture)
    is_built_for_one_size = published and published.fixed_input_size
    return replace(spec, image_size=image_size if is_built_for_one_size else None)


def fit_stride(spec: BackboneSpec, image_size: int, cells: int = DENSE_CELLS) -> BackboneSpec:
    """Return `spec` with the largest stride that leaves a map `cells` wide, or else with the lowest that it offers."""
    check_name(spec.name)
    if not spec.is_built_by_timm:
        return spec
    removed_by_stem = stem_stride(spec.timm_arguments()[0]) if spec.small_stem else 1
    best = spec
    for stock_stride in _STRIDES:
        stride = stock_stride // removed_by_stem
        candidate = replace(spec, output_stride=stride)
        if not _has_stride(candidate):
            break
        best = candidate
        if image_size >= cells * stride:
            break
    return best


def check_stride(spec: BackboneSpec) -> None:
    """Refuse a stride that the built backbone would not really have."""
    with torch.device("meta"):
        create_backbone(spec)  # Where timm itself refuses the stride, this gives the better message.
    if not _has_stride(spec):
        raise UserError(f"--output-stride is {spec.output_stride}, which {spec.name} does not offer. Leave it unset.")


def _has_stride(spec: BackboneSpec) -> bool:
    """Measure the stride, since some of timm's models accept one and ignore it."""
    try:
        with torch.device("meta"):
            images = torch.empty(1, spec.channels, _TRIAL_SIZE, _TRIAL_SIZE)
            cells = create_backbone(spec).eval().forward_features(images).shape[-1]
    except (UserError, RuntimeError, AssertionError, AttributeError):
        return False
    return bool(_TRIAL_SIZE // cells == spec.output_stride)


def _create_as_it_is(spec: BackboneSpec, drop_path: float) -> Any:
    """Return a network of transformers or of the user's own, whose form cannot be changed."""
    changes = {"--output-stride": spec.output_stride, "--small-stem": spec.small_stem}
    if spec.is_module:
        changes["--drop-path"] = bool(drop_path)
    for flag, value in changes.items():
        if value:
            raise UserError(f"{flag} can change only timm's networks, and not {spec.name}. Leave it out.")
    if spec.is_module:
        return copy_of_module(spec.name)
    return build_network(spec.name, spec.model_args, spec.channels, drop_path)


def _create_in_timm(spec: BackboneSpec, drop_path: float) -> Any:
    """Return timm's model. If timm fails, name the setting that is most likely at fault."""
    architecture, arguments = spec.timm_arguments()
    try:
        return timm.create_model(architecture, num_classes=0, drop_path_rate=drop_path or None, **arguments)
    except (AssertionError, TypeError, KeyError, ValueError, ZeroDivisionError, RuntimeError) as error:
        is_dilated = "output_stride" in arguments
        if spec.arguments and not is_dilated:
            raise UserError(f"timm cannot build {spec.name} with the model_args {spec.arguments}: {error}") from error
        if "drop_path" in str(error):
            raise UserError(f"--drop-path is {drop_path}, which {spec.name} does not offer. Leave it out.") from error
        if is_dilated:
            raise UserError(
                f"--output-stride is {spec.output_stride}, which timm cannot give {spec.name}. Leave it unset. "
                "ResNets and ConvNeXts take 32, 16 or 8, and with --small-stem 8, 4 or 2."
            ) from error
        if spec.image_size is not None:
            raise UserError(f"--image-size is {spec.image_size}, for which timm cannot build {spec.name}.") from error
        raise


def _set_layer_norm_eps(backbone: nn.Module, eps: float) -> None:
    for module in backbone.modules():
        if isinstance(module, nn.LayerNorm):
            module.eps = eps


def _dilate_whole_last_stage(resnet: Any) -> None:
    dilation = resnet.layer4[1].conv2.dilation
    resnet.layer4[0].conv2.dilation = dilation
    resnet.layer4[0].conv2.padding = dilation


def _give_vggface2_form(resnet: Any) -> None:
    """Make it the ResNet-50 of Cao et al. 2018, which has torchvision's keys and shapes but gives other features."""
    resnet.maxpool = nn.MaxPool2d(3, stride=2, ceil_mode=True)
    for stage in (resnet.layer2, resnet.layer3, resnet.layer4):
        # It downsamples in a stage's first 1x1 convolution, and not in the 3x3 one.
        stage[0].conv1.stride = stage[0].conv2.stride
        stage[0].conv2.stride = (1, 1)
    resnet.global_pool = nn.Sequential(nn.AvgPool2d(7, stride=1), nn.Flatten())
