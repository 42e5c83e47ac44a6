"""Pretrain a ViT on unlabelled images with DINOv2: from random weights, or on from --weights.

accelerate launch scripts/pretrain_dinov2.py --data FOLDER --weights facebook/dinov2-small

Without --data it runs a built-in demo. The same command again resumes a run that was stopped.
"""

import sys

from ssl_models.core.settings.command_line import parse_config
from ssl_models.methods.dinov2.config import RECIPES, Dinov2Config
from ssl_models.training.command import TrainingResult, run_command


def main(config: Dinov2Config) -> TrainingResult:
    from ssl_models.data.views.random_views import RandomViews, two_views
    from ssl_models.methods.dinov2.build import MaskedViews, build_dinov2, dinov2_optimizer, dinov2_schedule
    from ssl_models.pretraining.monitor import FeatureMonitor
    from ssl_models.training.hardware import make_accelerator
    from ssl_models.training.run import Run

    accelerator = make_accelerator(config.run)
    model, data, description, config = build_dinov2(config)
    preprocessing = description.preprocessing
    views = MaskedViews(config.views, model, preprocessing, accelerator)

    with Run(accelerator, config, model, dinov2_optimizer(model, config), data, description) as run:
        schedule = dinov2_schedule(config, run.plan)
        pair = RandomViews(
            [two_views(config.views, config.views.image_size, config.views.global_crop_area)], preprocessing
        )
        monitor = FeatureMonitor(
            model.teacher_backbone, data, config.monitor, preprocessing, run.loading, pooled_views=pair
        )

        for step in run.steps(monitor):
            values = schedule(step.index)
            model.temperature.fill_(values["teacher_temperature"])
            run.backward_whole(step.batches, views)
            model.update_teacher(values["teacher_momentum"], applied=run.optimizer_step(**values))
        return run.finish()


if __name__ == "__main__":
    run_command(main, lambda: parse_config(Dinov2Config, sys.argv[1:], RECIPES, __doc__))
