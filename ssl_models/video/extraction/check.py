"""What check_data does for videos: it decodes every frame, as an extraction does."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from ssl_models.core.preprocessing import ValueMap
from ssl_models.data.checking.check import Checks
from ssl_models.data.checking.findings import Finding
from ssl_models.data.checking.reports import Report
from ssl_models.data.formats.photos import SUFFIXES
from ssl_models.data.images import Images
from ssl_models.data.index import Index, Splits, texts
from ssl_models.data.sources.folders import FileStore
from ssl_models.data.sources.layout import splits_of
from ssl_models.video.extraction.decoding import Damage, decode_frames
from ssl_models.video.extraction.files import find_videos
from ssl_models.video.features.names import VIDEO_SUFFIXES
from ssl_models.video.features.videos import BrokenVideo


def video_checks(location: str) -> Checks:
    """Return how check_data opens, inspects and summarises the videos at `location`."""
    return Checks(partial(open_video_files, location), inspect_video, "videos", summarize_videos)


def are_mostly_videos(endings: Sequence[str]) -> bool:
    """Return whether files with these suffixes include videos, and no more images than videos."""
    videos = sum(ending in VIDEO_SUFFIXES for ending in endings)
    images = sum(ending in SUFFIXES for ending in endings)
    return videos >= max(1, images)


def open_video_files(location: str) -> Splits:
    """List the video files at `location` as an index, in the splits that their folders name."""
    root, paths = find_videos(location)
    index = Index(location=str(root), store=FileStore(root, paths), rows=np.arange(len(paths)), paths=texts(paths))
    return splits_of(index.sorted_by_path())


def inspect_video(videos: Images, _value_map: ValueMap | None, index: int) -> Finding:
    """Decode one video. Its finding's `more` holds its seconds, and what it lost in decoding."""
    file = videos.name(index)
    damage = Damage()
    size = None
    try:
        for frame in decode_frames(file, damage):
            if size is None:
                _, height, width = frame.pixels().shape
                size = width, height
    except BrokenVideo as error:
        return Finding(problem=str(error))
    checksum = ""
    with suppress(OSError), Path(file).open("rb") as opened:
        checksum = hashlib.file_digest(opened, "sha1").hexdigest()
    return Finding(checksum, size, more=(round(frame.time, 1), str(damage)))


def summarize_videos(videos: Images, findings: Sequence[Finding], _earlier: Sequence[Images]) -> Report:
    """Return the shortest, median and longest length in seconds, and the videos that lost frames."""
    decoded = {index: finding.more for index, finding in enumerate(findings) if finding.more}
    lengths = [seconds for seconds, _ in decoded.values()]
    return {
        "length": np.quantile(lengths, [0, 0.5, 1], method="lower").tolist() if lengths else [],
        "damaged": [{"file": videos.name(index), "reason": damage} for index, (_, damage) in decoded.items() if damage],
    }
