"""What every format starts from and ends with."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from ssl_models.errors import UserError
from ssl_models.nn.backbones import check_stride
from ssl_models.nn.features import pools_a_map
from ssl_models.preprocessing import ValueMap
from ssl_models.weights.files import TEACHER_PREFIX, Description, on_cpu, with_prefix
from ssl_models.weights.loading import build_backbone
from ssl_models.weights.start import read_described

_PHOTO = "rgb = np.random.default_rng(0).integers(0, 256, {shape}, np.uint8)  # Your image."
_MAPPING = """
low, high, mean = np.array([{low}, {high}, {mean}])
stored = np.random.default_rng(0).uniform(min(low), max(high), {shape})  # Your image as stored, with its bands last.
values = stored[..., {bands}]
values = np.where((abs(values) <= 1e30){marked}{opaque}, values, mean)  # Treat a file's own no-data value so too.
levels = (255 * ((values - low) / (high - low)).clip(0, 1)).astype(np.float32)
"""


@dataclass(frozen=True)
class Trained:
    backbone: Any
    description: Description

    @property
    def tensors(self) -> dict[str, Tensor]:
        return on_cpu(self.backbone.state_dict())

    def expected(self, images: Tensor) -> list[Tensor]:
        """What an export's `results` must equal."""
        return [self.backbone.forward_features(images) if pools_a_map(self.backbone) else self.backbone(images)]

    def mean_and_std(self, scale: float = 1) -> tuple[list[float], list[float]]:
        preprocessing = self.description.preprocessing
        mean, std = ([float(f"{scale * x:.10g}") for x in values] for values in (preprocessing.mean, preprocessing.std))
        return mean, std

    def refuse(self, consumer: str, reason: str) -> UserError:
        spec = self.description.backbone
        if not spec.opens_in_timm:
            others = "--format onnx, or ssl_models.load"
        elif spec.is_users_own or self.description.preprocessing.values:
            others = "--format timm or onnx"
        else:
            others = "--format timm, transformers or onnx"
        return UserError(f"This {spec.name} cannot go to {consumer}: {reason}. Use {others}.")


@dataclass(frozen=True, kw_only=True)
class Export:
    files: Mapping[str, bytes]
    needs: tuple[str, ...]
    """The modules that the snippet imports."""
    imports: str
    code: str
    """Goes from `folder` and `rgb`, an (H, W, 3) uint8 array, to the `results`."""
    size: int | tuple[int, int]
    """H and W."""
    results: str = "[features]"
    """An expression for the arrays that are checked: by default the backbone's last map."""
    notes: list[str] = field(default_factory=list)
    """What its users must know. They are printed, and stored in the example and the record."""
    why_unchecked: str | None = None
    """Set where no fresh interpreter can run the snippet."""

    def snippet(self, folder: str, values: ValueMap | None = None, folder_imports: str = "") -> str:
        """`folder` is a Python expression. With `values`, it starts from `stored`, a file's own values."""
        size = (self.size, self.size) if isinstance(self.size, int) else self.size
        if values is None:
            image = _PHOTO.format(shape=(*size, 3))
        else:
            image = _MAPPING.format(
                **{name: list(getattr(values, name)) for name in ("low", "high", "mean")},
                shape=(*size, values.stored_bands),
                bands=[band - 1 for band in values.bands],
                marked="" if values.nodata is None else f" & (values != {values.nodata})",
                opaque=" & (stored[..., -1:] != 0)" * values.has_opacity,
            )
        code = self.code.strip() if values is None else re.sub(r"(?<![\w'])rgb\b", "levels", self.code.strip())
        imports = f"{folder_imports}import numpy as np\n{self.imports.strip()}"
        return f"{imports}\n\nfolder = {folder}\n{image.strip()}\n{code}\n"


def open_trained(location: str, network: str | None, output_stride: int | None) -> Trained:
    """`network` is "student" or "teacher". Unset: the one that its run scored."""
    file, tensors, description = read_described(location)
    is_teachers = description.prefix == TEACHER_PREFIX or (description.method == "DINOv2" and not description.prefix)
    if network is not None and (network == "teacher") != is_teachers:
        prefix = TEACHER_PREFIX if network == "teacher" else "backbone."
        if not with_prefix(tensors, prefix):
            raise UserError(
                f"{file} holds no {network}. CLoVE and DINOv2 have both, in a run's folder or a checkpoint, not in "
                "backbone/."
            )
        description = replace(description, prefix=prefix, method=f"{description.method} (its {network})", scores={})
    if output_stride not in (None, description.backbone.output_stride):
        description = replace(
            description, backbone=replace(description.backbone, output_stride=output_stride), scores={}
        )
        check_stride(description.backbone)
    backbone = build_backbone(file, tensors, description)
    if bad := next((name for name, x in backbone.state_dict().items() if not x.isfinite().all()), None):
        raise UserError(f"{file} holds values that are not finite, in {bad}. Use other weights.")
    return Trained(backbone, description.for_backbone_alone())
