"""Say whether a clip is in a feature store, and where.

python scripts/search_videos.py --data STORE --query VIDEO --json hits.json --html hits.html

The first search indexes the store's videos and calibrates the threshold, and keeps both. Later ones add what is new.
"""

import sys

from ssl_models.core.console import is_main_process
from ssl_models.core.settings.command_line import parse_flags
from ssl_models.training.command import run_command
from ssl_models.video.search.config import SearchConfig


def main(config: SearchConfig) -> None:
    from ssl_models.video.search.job import search_all

    search_all(config)


if __name__ == "__main__" and is_main_process():
    run_command(main, lambda: parse_flags(SearchConfig, sys.argv[1:], __doc__), resumable=False)
