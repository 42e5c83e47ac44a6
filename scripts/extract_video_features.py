"""Turn a folder of videos into a feature store, for search and for training.

accelerate launch scripts/extract_video_features.py --data VIDEOS --output-dir STORE

The same command again finishes an extraction that was stopped, and adds the videos that are new or have changed.
"""

import sys

from ssl_models.core.settings.command_line import parse_flags
from ssl_models.core.settings.training import RunConfig
from ssl_models.training.command.running import run_command
from ssl_models.video.extraction.config import ExtractionConfig


def main(config: ExtractionConfig) -> None:
    from ssl_models.training.machine.hardware import make_accelerator
    from ssl_models.video.extraction.job import extract

    extract(config, make_accelerator(RunConfig(), exact=True))


if __name__ == "__main__":
    run_command(main, lambda: parse_flags(ExtractionConfig, sys.argv[1:], __doc__))
