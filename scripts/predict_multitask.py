"""Apply a multi-task network to images of any size: a file for each task, and a picture of them side by side.

accelerate launch scripts/predict_multitask.py --weights RUN --data FOLDER --output-dir PREDICTIONS
"""

import sys

from ssl_models.core.settings.command_line import parse_flags
from ssl_models.core.settings.training import RunConfig
from ssl_models.dense.config import PredictionConfig
from ssl_models.training.command.running import run_command


def main(config: PredictionConfig) -> None:
    from ssl_models.dense.prediction.job import predict
    from ssl_models.methods.multitask.loading import open_multitask_network
    from ssl_models.training.machine.hardware import make_accelerator

    accelerator = make_accelerator(RunConfig(), exact=True)
    network, metadata, _ = open_multitask_network(config.weights)
    predict(config, accelerator, network, metadata)


if __name__ == "__main__":
    run_command(main, lambda: parse_flags(PredictionConfig, sys.argv[1:], __doc__), resumable=False)
