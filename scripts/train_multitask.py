"""Train one network for several dense tasks: segmentation, depth, normals, edges, saliency and parts.

accelerate launch scripts/train_multitask.py --data FOLDER --tasks segmentation depth --pretrained

accelerate launch scripts/train_multitask.py --config nyud_pgt --data FOLDER_WITH_NYUDv2

Without --data it runs a built-in demo. The same command again resumes a run that was stopped.
"""

import sys

from ssl_models.core.settings.command_line import parse_config
from ssl_models.methods.multitask.config import RECIPES, MultiTaskConfig
from ssl_models.training.command import TrainingResult, run_command


def main(config: MultiTaskConfig) -> TrainingResult:
    from ssl_models.dense.data.views import DenseViews
    from ssl_models.dense.evaluation.training_images import record_training_images
    from ssl_models.dense.scores.monitor import DenseMonitor
    from ssl_models.methods.multitask.build import build_multitask, learning_rates, open_dense_data, task_turns
    from ssl_models.methods.multitask.start import is_shared_encoder
    from ssl_models.methods.multitask.step import train_step
    from ssl_models.training.compiling import prepare_views
    from ssl_models.training.hardware import make_accelerator
    from ssl_models.training.optimizers import build_optimizer
    from ssl_models.training.run import Run

    accelerator = make_accelerator(config.run)
    data, config = open_dense_data(config)
    model, description, config = build_multitask(config, data)
    tasks, preprocessing = model.spec.tasks, description.preprocessing
    data = data.read_as(preprocessing.reading)
    views = prepare_views(
        DenseViews(tasks, preprocessing, data.cropping.size, config.views.colour_probability), accelerator
    )
    optimizer = build_optimizer(model, config.optimizer, is_shared_encoder)

    with Run(accelerator, config, model, optimizer, data, description) as run:
        schedule = learning_rates(config.optimizer, run.plan)
        monitor = DenseMonitor(model, data, config.monitor, preprocessing, run.loading)
        record_training_images(run, data, config.encoder.weights)

        for step in run.steps(monitor):
            turns = task_turns(len(tasks), config.run.seed, step.index // run.plan.steps_per_epoch, accelerator.device)
            train_step(run, model, [views(batch) for batch in step.batches], turns, schedule(step.index))
        return run.finish()


if __name__ == "__main__":
    run_command(main, lambda: parse_config(MultiTaskConfig, sys.argv[1:], RECIPES, __doc__))
