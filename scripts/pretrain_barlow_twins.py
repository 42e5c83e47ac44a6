"""Pretrain a backbone with Barlow Twins: on unlabelled images, or on several images of each identity.

accelerate launch scripts/pretrain_barlow_twins.py --data FOLDER

accelerate launch scripts/pretrain_barlow_twins.py --data FOLDER_OF_IDENTITIES --pairs disjoint

Without --data it runs a built-in demo. The same command again resumes a run that was stopped.
"""

from ssl_models.methods.barlow_twins import RECIPES, BarlowTwinsConfig
from ssl_models.training import TrainingResult, run_script


def main(config: BarlowTwinsConfig) -> TrainingResult:
    # These import torch, for which --help need not wait.
    from ssl_models.methods.barlow_twins import BarlowTwins, TwinMonitor, TwinViews, set_up_barlow_twins
    from ssl_models.training import Run, build_optimizer, cosine_from_zero, make_accelerator, prepare_views

    accelerator = make_accelerator(config.run)

    setup = set_up_barlow_twins(config)
    config = setup.config  # It now has the defaults that follow from the data and the weights.
    views = prepare_views(TwinViews(config.views, setup.preprocessing), accelerator)

    model = BarlowTwins(setup.backbone, setup.width, config.model)
    setup.load_weights(model, heads=["projector"])
    optimizer = build_optimizer(model, config.optimizer)

    with Run(accelerator, config, model, optimizer, setup.data, setup.metadata) as run:
        schedule = cosine_from_zero(config.optimizer, run.plan)
        monitor = TwinMonitor(model, setup, run.loading, run.plan.batch_size)

        for step in run.steps(monitor):
            run.backward_whole(step.batches, views.twins)
            run.optimizer_step(**schedule(step.index))
        return run.finish()


if __name__ == "__main__":
    run_script(main, BarlowTwinsConfig, RECIPES, __doc__)
