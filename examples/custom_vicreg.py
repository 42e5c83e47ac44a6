"""A copy of scripts/pretrain_vicreg.py with a loss, an augmentation and a flag of its own.

accelerate launch examples/custom_vicreg.py --data FOLDER --erased-side 0.4

It still resumes exactly, and gives the same result on any number of processes.
"""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from ssl_models import UserError
from ssl_models.methods.vicreg import RECIPES, Vicreg, VicregConfig, set_up_vicreg
from ssl_models.pretraining import (
    FeatureMonitor,
    ImageBatch,
    RandomViews,
    all_sum,
    process_count,
    random_numbers,
    two_views,
)
from ssl_models.training import (
    Run,
    TrainingResult,
    build_optimizer,
    make_accelerator,
    prepare_views,
    run_script,
    warmup_cosine,
)


@dataclass(frozen=True, kw_only=True)
class ErasingConfig:
    """Random erasing (Zhong et al. 2020)."""

    erased_side: float = 0.25
    """The side of the square that is erased in each view, as a share of the view's side."""

    def __post_init__(self) -> None:
        if not 0 <= self.erased_side < 1:
            raise UserError(f"--erased-side is {self.erased_side}; it must be at least 0 and below 1.")


@dataclass(frozen=True, kw_only=True)
class CustomConfig(VicregConfig):
    erasing: ErasingConfig = field(default_factory=ErasingConfig)

    @property
    def method(self) -> str:
        return "Custom VICReg"


class CustomVicreg(Vicreg):
    """VICReg with one more term, which makes the backbone's own features of the two views point the same way."""

    def loss(self, features: Tensor) -> dict[str, Tensor]:
        terms = super().loss(features)
        distances = 1 - F.cosine_similarity(features[:, 0], features[:, 1])
        alignment = all_sum(distances.mean()) / process_count()
        return terms | {"loss": terms["loss"] + alignment, "alignment_loss": alignment}


def erase_squares(views: Tensor, corners: Tensor, side_share: float) -> Tensor:
    """Set a square of each (N, C, S, S) view to the mean colour. `corners` are (N, 2) numbers in [0, 1)."""
    size = views.shape[-1]
    side = side_share * size
    offsets = torch.arange(size, device=views.device) - corners[..., None] * (size - side)  # (N, 2, S)
    rows, columns = ((offsets >= 0) & (offsets < side)).unbind(1)
    return views.masked_fill(rows[:, None, :, None] & columns[:, None, None, :], 0)


def main(config: CustomConfig) -> TrainingResult:
    accelerator = make_accelerator(config.run)

    setup = set_up_vicreg(config)
    config = setup.config
    view_pair = two_views(config.views, config.views.image_size, config.views.crop_area)
    views = prepare_views(RandomViews([view_pair], setup.preprocessing), accelerator)
    scored_views = RandomViews([view_pair], setup.preprocessing)

    def erased_views(batch: ImageBatch) -> Tensor:
        (both_views,) = views(batch).views  # All first views, then all second ones.
        corners = torch.cat(random_numbers(batch, 4).chunk(2, dim=1))
        return erase_squares(both_views, corners, config.erasing.erased_side)

    model = CustomVicreg(setup.backbone, setup.width, config.model)
    setup.load_weights(model, heads=["projector"])
    optimizer = build_optimizer(model, config.optimizer)

    with Run(accelerator, config, model, optimizer, setup.data, setup.metadata) as run:
        schedule = warmup_cosine(config.optimizer, run.plan)
        monitor = FeatureMonitor(model.backbone, setup, run.loading, pooled_views=scored_views)

        for step in run.steps(monitor):
            run.backward_whole(step.batches, erased_views)
            run.optimizer_step(**schedule(step.index))
        return run.finish()


if __name__ == "__main__":
    run_script(main, CustomConfig, RECIPES, __doc__)
