"""Turn images into embeddings, stored with their file names.

accelerate launch scripts/embed_images.py --weights RUN --data FOLDER

The same command again resumes a job that was stopped, and embeds the files that have changed.
"""

import sys
from pathlib import Path

from ssl_models.core.settings.command_line import parse_flags
from ssl_models.core.settings.training import RunConfig
from ssl_models.evaluation.embedding.config import EmbeddingConfig
from ssl_models.training.command.running import run_command


def main(config: EmbeddingConfig) -> Path:
    """Embed the images, and return the folder that holds their embeddings."""
    from ssl_models.evaluation.embedding.job import embed_images
    from ssl_models.training.machine.hardware import make_accelerator

    accelerator = make_accelerator(RunConfig(), exact=True)
    return embed_images(config, accelerator)


if __name__ == "__main__":
    run_command(main, lambda: parse_flags(EmbeddingConfig, sys.argv[1:], __doc__))
