"""Train a classifier on labelled images. A few of each class will do.

accelerate launch scripts/train_classifier.py --data LABELLED

It fits a head on the frozen features of DINOv2, fine-tunes the last blocks, and delivers whichever validates better.
Without --data it runs a built-in demo. The same command again resumes a run that was stopped.
"""

from ssl_models.methods.classifier import RECIPES, ClassifierConfig
from ssl_models.training import TrainingResult, run_script


def main(config: ClassifierConfig) -> TrainingResult:
    # These import torch, for which --help need not wait.
    from ssl_models.methods.classifier import (
        ClassifierMonitor,
        LearningClassifier,
        classifier_schedule,
        classifier_views,
        set_up_classifier,
    )
    from ssl_models.training import Run, build_optimizer, make_accelerator, prepare_views

    accelerator = make_accelerator(config.run)

    setup = set_up_classifier(config)
    config = setup.config  # It now has the defaults that follow from the data and the weights.

    model = LearningClassifier(setup.backbone, setup.width, setup.head)
    views = prepare_views(classifier_views(setup), accelerator)
    optimizer = build_optimizer(model, config.optimizer)

    with Run(accelerator, config, model, optimizer, setup.data, setup.metadata) as run:
        schedule = classifier_schedule(config.optimizer, run.plan)
        monitor = ClassifierMonitor(model, setup, run)
        if run.is_new:
            monitor.fit_first_head()

        for step in run.steps(monitor):
            for batch in step.batches:
                run.backward(views(batch).views[0], setup.data.targets_of(batch))
            run.optimizer_step(**schedule(step.index))
        return run.finish()


if __name__ == "__main__":
    run_script(main, ClassifierConfig, RECIPES, __doc__)
