"""Teach any backbone the features of a frozen foundation model, on unlabelled images.

accelerate launch scripts/distill.py --data FOLDER --backbone resnet18

If --teacher is a run of train_classifier.py, the student is a classifier of the same classes.
Without --data it runs a built-in demo. The same command again resumes a run that was stopped.
"""

from ssl_models.methods.distill import RECIPES, DistillConfig
from ssl_models.training import TrainingResult, run_script


def main(config: DistillConfig) -> TrainingResult:
    # These import torch, for which --help need not wait.
    from ssl_models.methods.distill import DistillMonitor, Student, Targets, TeacherFeatures, set_up_distillation
    from ssl_models.training import Run, build_optimizer, make_accelerator, warmup_cosine

    accelerator = make_accelerator(config.run)

    setup = set_up_distillation(config)
    config = setup.config  # It now has the defaults that follow from the data and the weights.

    model = Student(setup.backbone, setup.student_widths, setup.teacher_widths, config.loss, setup.teacher.head)
    setup.load_weights(model, heads=["global_head", "dense_head"])
    optimizer = build_optimizer(model, config.optimizer)

    with Run(accelerator, config, model, optimizer, setup.data, setup.metadata) as run:
        schedule = warmup_cosine(config.optimizer, run.plan)
        teacher_features = TeacherFeatures(setup, run.folder, run.loading)
        teach = Targets(setup, teacher_features, accelerator)
        monitor = DistillMonitor(model, setup, teacher_features, run.loading)

        for step in run.steps(monitor):
            lesson = teach(step.batches)
            for images, targets in lesson.micro_batches():
                run.backward(images, targets, lesson.step_features)
            applied = run.optimizer_step(**schedule(step.index))
            model.remember(lesson.step_features, applied)
        return run.finish()


if __name__ == "__main__":
    run_script(main, DistillConfig, RECIPES, __doc__)
