"""Pretrain a convolutional backbone on unlabelled images with CLoVE.

accelerate launch scripts/pretrain_clove.py --data FOLDER

Without --data it runs a built-in demo. The same command again resumes a run that was stopped.
"""

import sys

from ssl_models.config.command_line import parse_config
from ssl_models.methods.clove.config import RECIPES, CloveConfig
from ssl_models.training.command import run_command


def main(config: CloveConfig) -> None:
    from ssl_models.data.training_data import open_training_data
    from ssl_models.evaluation.monitor import Monitor
    from ssl_models.methods.clove.build import build_clove
    from ssl_models.methods.clove.pictures import draw_pictures
    from ssl_models.methods.clove.views import multi_crop, view_pair
    from ssl_models.training.compiling import prepare_views
    from ssl_models.training.hardware import make_accelerator
    from ssl_models.training.optimizers import build_optimizer
    from ssl_models.training.run import Run
    from ssl_models.training.schedules import Cosine, learning_rate_schedule

    accelerator = make_accelerator(config.run)
    model, description, config = build_clove(config)
    data = open_training_data(config.data, config.monitor)
    views = prepare_views(multi_crop(config.views, description.preprocessing), accelerator)

    with Run(accelerator, config, model, build_optimizer(model, config.optimizer), data, description) as run:
        learning_rate = learning_rate_schedule(config.optimizer, run.plan)
        momentum = Cosine(peak=config.model.teacher_momentum, end=1.0, total_steps=run.plan.total_steps)
        pair = view_pair(config.views, description.preprocessing)
        monitor = Monitor(model.backbone, data, config.monitor, description.preprocessing, run.loading)

        def evaluate_if_due() -> None:
            if run.evaluation_due:
                run.record_scores(monitor.score(pair), draw_pictures(model, views, monitor.examples(8)))

        for step in run.steps():
            evaluate_if_due()
            for batch in step.batches:
                run.backward(*views(batch))
            applied = run.optimizer_step(learning_rate(step.index), teacher_momentum=momentum(step.index))
            model.update_teacher(momentum(step.index), applied)
        evaluate_if_due()
        run.finish()


if __name__ == "__main__":
    run_command(main, lambda: parse_config(CloveConfig, sys.argv[1:], RECIPES, __doc__))
