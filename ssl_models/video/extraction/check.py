"""What check_data does for videos: every frame is decoded, as in an extraction."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from ssl_models.data.checking.check import Checks, Finding, Report
from ssl_models.data.formats.photos import SUFFIXES
from ssl_models.data.images import Images
from ssl_models.data.index import Index, Splits, texts
from ssl_models.data.sources.folders import FileStore
from ssl_models.data.sources.layout import splits_of
from ssl_models.video.extraction.collection import find_videos
from ssl_models.video.extraction.decoding import Damage, decode_frames
from ssl_models.video.features.videos import VIDEO_SUFFIXES, BrokenVideo


def video_checks(location: str) -> Checks:
    return Checks(partial(open_video_files, location), inspect_video, "videos", summarize_videos)


def are_mostly_videos(endings: Sequence[str]) -> bool:
    return sum(x in VIDEO_SUFFIXES for x in endings) >= max(1, sum(x in SUFFIXES for x in endings))


def open_video_files(location: str) -> Splits:
    root, paths = find_videos(location)
    index = Index(location=str(root), store=FileStore(root, paths), rows=np.arange(len(paths)), paths=texts(paths))
    return splits_of(index.sorted_by_path())


def inspect_video(videos: Images, index: int) -> Finding:
    file, damage, size, checksum = videos.name(index), Damage(), None, ""
    try:
        for frame in decode_frames(file, damage):
            if size is None:
                _, height, width = frame.pixels().shape
                size = width, height
    except BrokenVideo as error:
        return Finding(problem=str(error))
    with suppress(OSError), Path(file).open("rb") as opened:
        checksum = hashlib.file_digest(opened, "sha1").hexdigest()
    return Finding(checksum, size, more=(round(frame.time, 1), str(damage)))


def summarize_videos(videos: Images, findings: Sequence[Finding], _earlier: Sequence[Images]) -> Report:
    read = {at: finding.more for at, finding in enumerate(findings) if finding.more}
    lengths = [seconds for seconds, _ in read.values()]
    return {
        "length": np.quantile(lengths, [0, 0.5, 1], method="lower").tolist() if lengths else [],
        "damaged": [{"file": videos.name(at), "reason": loss} for at, (_, loss) in read.items() if loss],
    }
