"""Teach any backbone the features of a frozen foundation model, on unlabelled images.

accelerate launch scripts/distill.py --data FOLDER --backbone resnet18

Without --data it runs a built-in demo. The same command again resumes a run that was stopped.
"""

import sys

from ssl_models.core.settings.command_line import parse_config
from ssl_models.methods.distill.config import RECIPES, DistillConfig
from ssl_models.training.command import TrainingResult, run_command


def main(config: DistillConfig) -> TrainingResult:
    from ssl_models.methods.distill.build import build_student
    from ssl_models.methods.distill.monitor import DistillMonitor
    from ssl_models.methods.distill.targets import Targets
    from ssl_models.methods.distill.teacher import TeacherFeatures
    from ssl_models.training.hardware import make_accelerator
    from ssl_models.training.optimizers import build_optimizer
    from ssl_models.training.run import Run
    from ssl_models.training.schedules import warmup_cosine

    accelerator = make_accelerator(config.run)
    model, teacher, data, description, config = build_student(config)

    with Run(accelerator, config, model, build_optimizer(model, config.optimizer), data, description) as run:
        schedule = warmup_cosine(config.optimizer, run.plan)
        stored = TeacherFeatures(teacher, config, data, run.folder, run.loading)
        targets = Targets(config, description.preprocessing, teacher, stored, accelerator)
        monitor = DistillMonitor(model, stored, data, config, description.preprocessing, run.loading)

        for step in run.steps(monitor):
            examples, of_step = targets(step.batches)
            while examples:
                run.backward(*examples.pop(0), of_step)
            model.remember(of_step, applied=run.optimizer_step(**schedule(step.index)))
        return run.finish()


if __name__ == "__main__":
    run_command(main, lambda: parse_config(DistillConfig, sys.argv[1:], RECIPES, __doc__))
