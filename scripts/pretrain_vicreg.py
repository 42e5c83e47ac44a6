"""Pretrain a backbone on unlabelled images with VICReg.

accelerate launch scripts/pretrain_vicreg.py --data FOLDER

Without --data it runs a built-in demo. The same command again resumes a run that was stopped.
"""

import sys

from ssl_models.core.settings.command_line import parse_config
from ssl_models.methods.vicreg.config import RECIPES, VicregConfig
from ssl_models.training.command import TrainingResult, run_command


def main(config: VicregConfig) -> TrainingResult:
    from ssl_models.data.views.random_views import RandomViews, two_views
    from ssl_models.methods.vicreg.build import build_vicreg
    from ssl_models.pretraining.monitor import FeatureMonitor
    from ssl_models.training.compiling import prepare_views
    from ssl_models.training.hardware import make_accelerator
    from ssl_models.training.optimizers import build_optimizer
    from ssl_models.training.run import Run
    from ssl_models.training.schedules import warmup_cosine

    accelerator = make_accelerator(config.run)
    model, data, description, config = build_vicreg(config)
    preprocessing = description.preprocessing
    pair = two_views(config.views, config.views.image_size, config.views.crop_area)
    views = prepare_views(RandomViews([pair], preprocessing), accelerator)

    with Run(accelerator, config, model, build_optimizer(model, config.optimizer), data, description) as run:
        schedule = warmup_cosine(config.optimizer, run.plan)
        scored = RandomViews([pair], preprocessing)  # Not the compiled ones: the batch sizes differ.
        monitor = FeatureMonitor(model.backbone, data, config.monitor, preprocessing, run.loading, pooled_views=scored)

        for step in run.steps(monitor):
            run.backward_whole(step.batches, lambda batch: views(batch).views[0])
            run.optimizer_step(**schedule(step.index))
        return run.finish()


if __name__ == "__main__":
    run_command(main, lambda: parse_config(VicregConfig, sys.argv[1:], RECIPES, __doc__))
