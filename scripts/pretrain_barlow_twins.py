"""Pretrain a backbone with Barlow Twins: on unlabelled images, or on several images of each identity.

accelerate launch scripts/pretrain_barlow_twins.py --data FOLDER

accelerate launch scripts/pretrain_barlow_twins.py --data FOLDER_OF_IDENTITIES --pairs disjoint

Without --data it runs a built-in demo. The same command again resumes a run that was stopped.
"""

import sys

from ssl_models.config.command_line import parse_config
from ssl_models.methods.barlow_twins.config import RECIPES, BarlowTwinsConfig
from ssl_models.training.command import run_command


def main(config: BarlowTwinsConfig) -> None:
    from ssl_models.evaluation.monitor import Monitor
    from ssl_models.methods.barlow_twins.build import build_barlow_twins, open_twin_data
    from ssl_models.methods.barlow_twins.rates import build_optimizer, rate_schedule
    from ssl_models.methods.barlow_twins.validation import Validation
    from ssl_models.methods.barlow_twins.views import TwinViews
    from ssl_models.training.compiling import prepare_views
    from ssl_models.training.hardware import make_accelerator
    from ssl_models.training.run import Run

    accelerator = make_accelerator(config.run)
    model, description, config = build_barlow_twins(config)
    data, pixels = open_twin_data(config), description.preprocessing
    views = prepare_views(TwinViews(config.views, pixels), accelerator)

    with Run(accelerator, config, model, build_optimizer(model, config.optimizer), data, description) as run:
        rates = rate_schedule(config.optimizer, run.plan)
        monitor = Monitor(model.backbone, data, config.monitor, pixels, run.loading)
        validation = Validation(model, data, config, pixels, run.loading, run.plan.batch_size)

        def evaluate_if_due() -> None:
            if run.evaluation_due:
                run.record_scores(monitor.score() | validation.score(), validation.pictures())

        for step in run.steps():
            evaluate_if_due()
            run.backward_whole(step.batches, views.twins)
            run.optimizer_step(**rates(step.index))
            run.validate(validation.loss, config.monitor.validate_every_epochs)
        evaluate_if_due()
        run.finish()


if __name__ == "__main__":
    run_command(main, lambda: parse_config(BarlowTwinsConfig, sys.argv[1:], RECIPES, __doc__))
