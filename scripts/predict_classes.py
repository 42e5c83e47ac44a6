"""Apply a classifier to images, and write each one's class and confidence into predictions.csv.

accelerate launch scripts/predict_classes.py --weights RUN --data FOLDER --output-dir OUT

The same command again resumes a job that was stopped, and classifies the files that have changed.
"""

import sys
from pathlib import Path

from ssl_models.core.settings.command_line import parse_flags
from ssl_models.core.settings.training import RunConfig
from ssl_models.methods.classifier.prediction_config import PredictionConfig
from ssl_models.training.command.running import run_command


def main(config: PredictionConfig) -> Path:
    """Classify the images, and return the folder that holds the predictions."""
    from ssl_models.methods.classifier.prediction import predict_classes
    from ssl_models.training.machine.hardware import make_accelerator

    accelerator = make_accelerator(RunConfig(), exact=True)
    return predict_classes(config, accelerator)


if __name__ == "__main__":
    run_command(main, lambda: parse_flags(PredictionConfig, sys.argv[1:], __doc__))
