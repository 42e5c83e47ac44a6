"""Take videos out of a feature store. No video file is touched.

python scripts/remove_videos.py --data STORE --videos 2024/street.mp4 other.mp4

python scripts/remove_videos.py --data STORE --missing

The same command again finishes a removal that was stopped.
"""

import sys
from dataclasses import dataclass
from pathlib import Path

from ssl_models.core.console import is_main_process
from ssl_models.core.errors import UserError
from ssl_models.core.settings.command_line import parse_flags
from ssl_models.training.command.running import run_command


@dataclass(frozen=True, kw_only=True)
class RemovalConfig:
    """The settings of remove_videos.py."""

    data: str
    """A feature store."""

    videos: tuple[str, ...] = ()
    """The videos to remove: their exact ids, or the paths of their files."""

    missing: bool = False
    """Remove the videos whose file has gone. Those of a folder that has lost all its videos stay."""

    missing_folders: bool = False
    """As --missing, and also where a whole folder is gone or empty, as it is when a disk is not mounted."""

    def __post_init__(self) -> None:
        if not (self.videos or self.missing or self.missing_folders):
            raise UserError("Say what to remove, with --videos ID... or --missing.")


def main(config: RemovalConfig) -> None:
    from ssl_models.video.features.removal import remove_videos

    store = Path(config.data).expanduser().absolute()
    remove_videos(store, config.videos, config.missing, config.missing_folders)


if __name__ == "__main__" and is_main_process():
    run_command(main, lambda: parse_flags(RemovalConfig, sys.argv[1:], __doc__), resumable=False)
