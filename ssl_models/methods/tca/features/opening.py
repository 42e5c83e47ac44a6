"""What `--data` may name for video retrieval."""

from itertools import islice
from pathlib import Path

from ssl_models.errors import UserError, did_you_mean
from ssl_models.methods.tca.config import DEMO_CLIPS
from ssl_models.methods.tca.features.demo import demo_clips
from ssl_models.methods.tca.features.store import open_store
from ssl_models.methods.tca.features.videos import Videos


def open_videos(location: str, flag: str = "--data") -> Videos:
    path = Path(location).expanduser().absolute()
    if location == DEMO_CLIPS:
        return demo_clips()
    if path.is_dir():
        return open_store(path)
    if path.is_file():
        from ssl_models.methods.tca.features.hdf5 import Hdf5Videos

        return Hdf5Videos(path)
    siblings = [sibling.name for sibling in islice(path.parent.glob("*"), 1000)]
    raise UserError(
        f"{flag} is {location}, which does not exist.{did_you_mean(path.name, siblings)} "
        "Give a feature store's folder or an HDF5 file."
    )
