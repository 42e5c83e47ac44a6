"""What every format starts from and ends with."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from ssl_models.backbones.adapters import adapt
from ssl_models.backbones.building import check_stride
from ssl_models.core.errors import UserError
from ssl_models.core.preprocessing import Preprocessing
from ssl_models.weights.exports.preparing import preparing_code
from ssl_models.weights.files import TEACHER_PREFIX, ModelMetadata, on_cpu, with_prefix
from ssl_models.weights.loading import build_backbone
from ssl_models.weights.start import read_described


@dataclass(frozen=True)
class Trained:
    backbone: Any
    description: ModelMetadata

    @property
    def tensors(self) -> dict[str, Tensor]:
        return on_cpu(self.backbone.state_dict())

    def expected(self, images: Tensor) -> list[Tensor]:
        """What an export's `results` must equal."""
        return [self.backbone.forward_features(images) if adapt(self.backbone).pools_a_map else self.backbone(images)]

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
    fits_image: bool = False
    """Whether the snippet crops and resizes its image for the network, which needs Pillow."""

    @property
    def modules(self) -> tuple[str, ...]:
        """All that must be installed for the snippet."""
        return (*self.needs, "PIL") if self.fits_image else self.needs

    def snippet(self, folder: str, preprocessing: Preprocessing, folder_imports: str = "") -> str:
        """`folder` is a Python expression. For a mapping of values, it starts from `stored`, a file's own values."""
        size = (self.size, self.size) if isinstance(self.size, int) else self.size
        code = self.code.strip()
        if preprocessing.values:
            code = re.sub(r"(?<![\w'])rgb\b", "levels", code)
        imports = f"{folder_imports}import numpy as np\n{self.imports.strip()}"
        if self.fits_image:
            imports += "\nfrom PIL import Image"
        return f"{imports}\n\nfolder = {folder}\n{preparing_code(preprocessing, size, self.fits_image)}\n{code}\n"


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
