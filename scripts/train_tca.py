"""Train an encoder that places related videos close together, on their frame features.

accelerate launch scripts/train_tca.py --data STORE

accelerate launch scripts/train_tca.py --config vcdb_paper --data vcdb.hdf5 --pairs vcdb.pickle

Without --data it runs a built-in demo. The same command again resumes a run that was stopped.
"""

import sys

from ssl_models.core.settings.command_line import parse_config
from ssl_models.methods.tca.config import RECIPES, TcaConfig
from ssl_models.training.command import TrainingResult, run_command


def main(config: TcaConfig) -> TrainingResult:
    import torch

    from ssl_models.core.distributed import on_main
    from ssl_models.methods.tca.build import build_tca
    from ssl_models.methods.tca.monitor import NoScores, RetrievalMonitor
    from ssl_models.methods.tca.pairs.batches import unpack
    from ssl_models.methods.tca.pairs.training_data import open_pair_data
    from ssl_models.training.compiling import compiled_if_wanted
    from ssl_models.training.hardware import make_accelerator
    from ssl_models.training.optimizers import build_optimizer
    from ssl_models.training.run import Run
    from ssl_models.training.schedules import epoch_cosine
    from ssl_models.video.retrieval.seen import write_seen

    accelerator = make_accelerator(config.run)
    data, config = open_pair_data(config)
    model, description, config = build_tca(config, data)

    with Run(accelerator, config, model, build_optimizer(model, config.optimizer), data, description) as run:
        on_main(lambda: write_seen(run.folder, data.seen))
        is_over = run.step == run.plan.total_steps
        features = None if is_over else data.on_device(config.data.features_on_device, accelerator.device)
        schedule = epoch_cosine(config.optimizer, run.plan)
        monitor = RetrievalMonitor(model.encoder, data.evaluation, run.loading) if data.evaluation else NoScores()
        encode_keys = compiled_if_wanted(model.encode_keys, accelerator)
        rows = torch.arange(run.plan.micro_batch_size, device=accelerator.device)

        for step in run.steps(monitor):
            keys, families = [], []
            for number, batch in enumerate(step.batches):
                videos, is_first = unpack(batch, features, data.reader.windows.longest), not number
                run.backward(
                    videos.anchors, videos.positives, videos.families, rows < is_first * accelerator.is_main_process
                )
                with accelerator.autocast():
                    keys.append(encode_keys(videos.negatives))
                families.append(videos.negative_families)
            applied = run.optimizer_step(**schedule(step.index))
            model.remember(torch.stack(keys), torch.stack(families), step.index, applied)
            model.follow(applied)
        return run.finish()


if __name__ == "__main__":
    run_command(main, lambda: parse_config(TcaConfig, sys.argv[1:], RECIPES, __doc__))
