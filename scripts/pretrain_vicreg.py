"""Pretrain a backbone on unlabelled images with VICReg.

accelerate launch scripts/pretrain_vicreg.py --data FOLDER

Without --data it runs a built-in demo. The same command again resumes a run that was stopped.
"""

from ssl_models.methods.vicreg import RECIPES, VicregConfig
from ssl_models.training import TrainingResult, run_script


def main(config: VicregConfig) -> TrainingResult:
    # These import torch, for which --help need not wait.
    from ssl_models.methods.vicreg import Vicreg, set_up_vicreg
    from ssl_models.pretraining import FeatureMonitor, RandomViews, two_views
    from ssl_models.training import Run, build_optimizer, make_accelerator, prepare_views, warmup_cosine

    accelerator = make_accelerator(config.run)

    setup = set_up_vicreg(config)
    config = setup.config  # It now has the defaults that follow from the data and the weights.
    view_pair = two_views(config.views, config.views.image_size, config.views.crop_area)
    views = prepare_views(RandomViews([view_pair], setup.preprocessing), accelerator)
    scored_views = RandomViews([view_pair], setup.preprocessing)  # Not compiled, since their batch size differs.

    model = Vicreg(setup.backbone, setup.width, config.model)
    setup.load_weights(model, heads=["projector"])
    optimizer = build_optimizer(model, config.optimizer)

    with Run(accelerator, config, model, optimizer, setup.data, setup.metadata) as run:
        schedule = warmup_cosine(config.optimizer, run.plan)
        monitor = FeatureMonitor(model.backbone, setup, run.loading, pooled_views=scored_views)

        for step in run.steps(monitor):
            run.backward_whole(step.batches, lambda batch: views(batch).views[0])
            run.optimizer_step(**schedule(step.index))
        return run.finish()


if __name__ == "__main__":
    run_script(main, VicregConfig, RECIPES, __doc__)
