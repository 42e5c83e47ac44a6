"""Say whether a clip is in a feature store, and where.

python scripts/search_videos.py --data STORE --query VIDEO --json hits.json --html hits.html

The first search indexes the store's videos and calibrates the threshold, and keeps both. Later ones add what is new.
"""

import sys
from functools import partial

from ssl_models.core.console import is_main_process
from ssl_models.core.settings.command_line import parse_flags
from ssl_models.training.command.running import run_command
from ssl_models.video.search.config import SearchConfig


def main(config: SearchConfig) -> None:
    from ssl_models.methods.tca.matching import open_encoder
    from ssl_models.video.search.job import search_all

    load_encoder = None if config.weights is None else partial(open_encoder, config.weights)
    search_all(config, load_encoder)


if __name__ == "__main__" and is_main_process():
    run_command(main, lambda: parse_flags(SearchConfig, sys.argv[1:], __doc__), resumable=False)
