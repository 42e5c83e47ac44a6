"""Pretrain a convolutional backbone on unlabelled images with CLoVE.

accelerate launch scripts/pretrain_clove.py --data FOLDER

Without --data it runs a built-in demo. The same command again resumes a run that was stopped.
"""

import sys

from ssl_models.core.settings.command_line import parse_config
from ssl_models.methods.clove.config import RECIPES, CloveConfig
from ssl_models.training.command import TrainingResult, run_command


def main(config: CloveConfig) -> TrainingResult:
    from ssl_models.data.views.random_views import multi_crop
    from ssl_models.methods.clove.build import build_clove
    from ssl_models.methods.clove.monitor import CloveMonitor
    from ssl_models.training.compiling import prepare_views
    from ssl_models.training.hardware import make_accelerator
    from ssl_models.training.optimizers import build_optimizer
    from ssl_models.training.run import Run
    from ssl_models.training.schedules import Cosine, warmup_cosine

    accelerator = make_accelerator(config.run)
    model, data, description, config = build_clove(config)
    views = prepare_views(multi_crop(config.views, description.preprocessing), accelerator)

    with Run(accelerator, config, model, build_optimizer(model, config.optimizer), data, description) as run:
        schedule = warmup_cosine(config.optimizer, run.plan)
        momentum = Cosine(peak=config.model.teacher_momentum, end=1.0, total_steps=run.plan.total_steps)
        monitor = CloveMonitor(model, data, config, description.preprocessing, run.loading)

        for step in run.steps(monitor):
            for batch in step.batches:
                run.backward(*views(batch))
            applied = run.optimizer_step(**schedule(step.index), teacher_momentum=momentum(step.index))
            model.update_teacher(momentum(step.index), applied)
        return run.finish()


if __name__ == "__main__":
    run_command(main, lambda: parse_config(CloveConfig, sys.argv[1:], RECIPES, __doc__))
