"""Pretrain a backbone with Barlow Twins: on unlabelled images, or on several images of each identity.

accelerate launch scripts/pretrain_barlow_twins.py --data FOLDER

accelerate launch scripts/pretrain_barlow_twins.py --data FOLDER_OF_IDENTITIES --pairs disjoint

Without --data it runs a built-in demo. The same command again resumes a run that was stopped.
"""

import sys

from ssl_models.core.settings.command_line import parse_config
from ssl_models.methods.barlow_twins.config import RECIPES, BarlowTwinsConfig
from ssl_models.training.command import TrainingResult, run_command


def main(config: BarlowTwinsConfig) -> TrainingResult:
    from ssl_models.methods.barlow_twins.build import build_barlow_twins
    from ssl_models.methods.barlow_twins.monitor import TwinMonitor
    from ssl_models.methods.barlow_twins.views import TwinViews
    from ssl_models.training.compiling import prepare_views
    from ssl_models.training.hardware import make_accelerator
    from ssl_models.training.optimizers import build_optimizer
    from ssl_models.training.run import Run
    from ssl_models.training.schedules import cosine_from_zero

    accelerator = make_accelerator(config.run)
    model, data, description, config = build_barlow_twins(config)
    preprocessing = description.preprocessing
    views = prepare_views(TwinViews(config.views, preprocessing), accelerator)

    with Run(accelerator, config, model, build_optimizer(model, config.optimizer), data, description) as run:
        schedule = cosine_from_zero(config.optimizer, run.plan)
        monitor = TwinMonitor(model, data, config, preprocessing, run.loading, run.plan.batch_size)

        for step in run.steps(monitor):
            run.backward_whole(step.batches, views.twins)
            run.optimizer_step(**schedule(step.index))
        return run.finish()


if __name__ == "__main__":
    run_command(main, lambda: parse_config(BarlowTwinsConfig, sys.argv[1:], RECIPES, __doc__))
