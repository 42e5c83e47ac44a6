"""Train an encoder that places related videos close together, on their frame features.

accelerate launch scripts/train_tca.py --data STORE

accelerate launch scripts/train_tca.py --config vcdb_paper --data vcdb.hdf5 --pairs vcdb.pickle

Without --data it runs a built-in demo. The same command again resumes a run that was stopped.
"""

from ssl_models.methods.tca import RECIPES, TcaConfig
from ssl_models.training import TrainingResult, run_script


def main(config: TcaConfig) -> TrainingResult:
    # These load torch, which --help should not wait for.
    import torch

    from ssl_models.methods.tca import Tca, build_monitor, build_video_encoder, describe_encoder, open_pair_data
    from ssl_models.training import Run, build_optimizer, compiled_if_wanted, epoch_cosine, make_accelerator

    accelerator = make_accelerator(config.run)
    data, config = open_pair_data(config)

    encoder, config = build_video_encoder(config, data)
    model = Tca.from_config(encoder, config.contrast)
    optimizer = build_optimizer(model, config.optimizer)

    with Run(accelerator, config, model, optimizer, data, describe_encoder(encoder)) as run:
        data.record_training_videos(run.folder)
        has_steps_left = run.step != run.plan.total_steps
        features = data.on_device(config.data.features_on_device, accelerator.device) if has_steps_left else None
        schedule = epoch_cosine(config.optimizer, run.plan)
        monitor = build_monitor(encoder, data, run.loading)
        encode_keys = compiled_if_wanted(model.encode_keys, accelerator)

        # The authors' Circle loss treats row 0 of a step's whole batch differently from all other rows.
        first_row = torch.arange(run.plan.micro_batch_size, device=accelerator.device) == 0
        no_row = torch.zeros_like(first_row)

        for step in run.steps(monitor):
            negative_keys = []
            negative_families = []
            for number, batch in enumerate(step.batches):
                videos = data.unpack(batch, features)
                is_first_batch = number == 0 and accelerator.is_main_process
                run.backward(videos.anchors, videos.positives, videos.families, first_row if is_first_batch else no_row)
                with accelerator.autocast():
                    negative_keys.append(encode_keys(videos.negatives))
                negative_families.append(videos.negative_families)
            applied = run.optimizer_step(**schedule(step.index))
            model.remember(torch.stack(negative_keys), torch.stack(negative_families), step.index, applied)
            model.follow(applied)
        return run.finish()


if __name__ == "__main__":
    run_script(main, TcaConfig, RECIPES, __doc__)
