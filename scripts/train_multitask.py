"""Train one network for several dense tasks: segmentation, depth, normals, edges, saliency and parts.

accelerate launch scripts/train_multitask.py --data FOLDER --tasks rooms:classes=13 depth:scale=0.001 --pretrained

accelerate launch scripts/train_multitask.py --config nyud_pgt --data FOLDER_WITH_NYUDv2

Without --data it runs a built-in demo. The same command again resumes a run that was stopped.
"""

import sys

from ssl_models.config.command_line import parse_config
from ssl_models.methods.multitask.config import RECIPES, MultiTaskConfig
from ssl_models.training.command import run_command


def main(config: MultiTaskConfig) -> None:
    from ssl_models.methods.multitask.build import build_multitask, open_dense_data
    from ssl_models.methods.multitask.data.views import DenseViews
    from ssl_models.methods.multitask.loss import mean_counts
    from ssl_models.methods.multitask.schedules import rate_schedule, task_turns
    from ssl_models.methods.multitask.scores.monitor import DenseMonitor, reading_of
    from ssl_models.training.compiling import prepare_views
    from ssl_models.training.hardware import make_accelerator
    from ssl_models.training.optimizers import plain_optimizer
    from ssl_models.training.run import Run

    accelerator = make_accelerator(config.run)
    data, config = open_dense_data(config)
    model, description, config = build_multitask(config, data)
    tasks, pixels = model.spec.tasks, description.preprocessing
    views = prepare_views(DenseViews(tasks, pixels, data.cropping.size, config.views.colour_probability), accelerator)
    optimizer = plain_optimizer(model, config.optimizer.optimizer, config.optimizer.weight_decay)

    with Run(accelerator, config, model, optimizer, data, description, reading_of(tasks)) as run:
        rate = rate_schedule(config.optimizer, run.plan)
        monitor = DenseMonitor(model, data, config.monitor, pixels, run.loading)

        def evaluate_if_due() -> None:
            if run.evaluation_due:
                run.record_scores(monitor.score(), monitor.pictures())

        for step in run.steps():
            evaluate_if_due()
            parts = [views(batch) for batch in step.batches]
            counts = mean_counts(tasks, [part.labels for part in parts])
            turns = task_turns(len(tasks), config.run.seed, step.index // run.plan.steps_per_epoch, accelerator.device)
            for images, labels in parts:
                run.backward(images, labels, counts, turns)
            run.optimizer_step(rate(step.index))
        evaluate_if_due()
        run.finish()


if __name__ == "__main__":
    run_command(main, lambda: parse_config(MultiTaskConfig, sys.argv[1:], RECIPES, __doc__))
