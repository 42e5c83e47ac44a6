"""Pretrain a ViT on unlabelled images with DINOv2: from random weights, or on from --weights.

accelerate launch scripts/pretrain_dinov2.py --data FOLDER --weights facebook/dinov2-small

Without --data it runs a built-in demo. The same command again resumes a run that was stopped.
"""

from ssl_models.methods.dinov2 import RECIPES, Dinov2Config
from ssl_models.training import TrainingResult, run_script


def main(config: Dinov2Config) -> TrainingResult:
    # These import torch, for which --help need not wait.
    from ssl_models.methods.dinov2 import Dinov2, MaskedViews, dinov2_optimizer, dinov2_schedule, set_up_dinov2
    from ssl_models.pretraining import FeatureMonitor, RandomViews, two_views
    from ssl_models.training import Run, make_accelerator

    accelerator = make_accelerator(config.run)

    setup = set_up_dinov2(config)
    config = setup.config  # It now has the defaults that follow from the data and the weights.
    views = MaskedViews(setup, accelerator)
    global_pair = two_views(config.views, config.views.image_size, config.views.global_crop_area)
    scored_views = RandomViews([global_pair], setup.preprocessing)

    model = Dinov2(setup.backbone, setup.width, len(global_pair) + config.views.local_crops, config.model)
    setup.load_weights(model, heads=["head", "mask_token"])
    model.make_teacher()
    optimizer = dinov2_optimizer(model, config)

    with Run(accelerator, config, model, optimizer, setup.data, setup.metadata) as run:
        schedule = dinov2_schedule(config, run.plan)
        monitor = FeatureMonitor(model.teacher_backbone, setup, run.loading, pooled_views=scored_views)

        for step in run.steps(monitor):
            scheduled = schedule(step.index)
            model.temperature.fill_(scheduled["teacher_temperature"])
            run.backward_whole(step.batches, views)
            applied = run.optimizer_step(**scheduled)
            model.update_teacher(scheduled["teacher_momentum"], applied)
        return run.finish()


if __name__ == "__main__":
    run_script(main, Dinov2Config, RECIPES, __doc__)
