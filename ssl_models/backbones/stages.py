"""The intermediate feature maps of a network, as timm describes and gives them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from timm.models import FeatureHooks
from torch import Tensor


class Stage(NamedTuple):
    """A layer whose map can feed a feature pyramid. Either field is None where the network does not state it."""

    width: int | None
    """The number of features in a cell."""
    stride: int | None
    """The number of pixels along the side of a cell."""


def list_stages(network: Any) -> list[Stage]:
    """Return the stages of a network from first to last. A module without timm's `feature_info` has none."""
    return [Stage(info.get("num_chs"), info.get("reduction")) for info in _feature_info(network)]


class StageReader:
    """Computes the maps of a network's last `count` stages.

    Most of timm's networks give them through `forward_intermediates`. The others get forward hooks, which stay.
    """

    def __init__(self, network: Any, count: int) -> None:
        stages = _feature_info(network)[-count:]
        self._count = len(stages)
        self._hooks = None
        if not hasattr(network, "forward_intermediates"):
            self._hooks = FeatureHooks(stages, network.named_modules())

    def __call__(self, network: Any, images: Tensor) -> list[Tensor]:
        """Return each stage's map, (B, h, w, D), for images (B, C, H, W)."""
        if self._hooks is None:
            maps = network.forward_intermediates(images, indices=self._count, stop_early=True, intermediates_only=True)
        else:
            self._hooks.get_output(images.device)  # Drops what recomputed blocks left in the last backward pass.
            network.forward_features(images)
            maps = self._hooks.get_output(images.device).values()
        return [feature_map.permute(0, 2, 3, 1) for feature_map in maps]


def _feature_info(network: Any) -> list[Mapping[str, Any]]:
    return list(getattr(network, "feature_info", ()))
