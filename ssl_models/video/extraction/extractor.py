"""What turns a store's videos into features: a backbone, a pooling and a whitening, all kept in the store."""

import hashlib
import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from ssl_models.core.errors import UserError
from ssl_models.core.migrations.stores import earlier_identity
from ssl_models.core.storage import write_atomically
from ssl_models.video.extraction.frame_features import FrameFeatures
from ssl_models.video.extraction.reader import FrameReader, Job
from ssl_models.video.extraction.whitening import Whitening, read_whitening
from ssl_models.video.features.shards import Stored, StoredVideo
from ssl_models.video.features.store import BACKBONE_FILE, WHITENING_FILE, StoreRecord
from ssl_models.weights.files import ModelMetadata, digest, serialize
from ssl_models.weights.loading import build_backbone, read_own_weights

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Extractor:
    """All that a store needs to give a new video the same kind of features as its others."""

    features: FrameFeatures
    metadata: ModelMetadata
    """The backbone's architecture and preprocessing."""
    whitening: Whitening | None
    """None until it is fitted, or always if the record has no components."""
    record: StoreRecord

    @classmethod
    def of_store(cls, folder: Path) -> "Extractor":
        """Load the extractor that a store keeps."""
        record = StoreRecord.read(folder)
        file, tensors, metadata = read_own_weights(folder / BACKBONE_FILE)
        features = FrameFeatures(build_backbone(file, tensors, metadata), metadata.preprocessing, record.pooling)
        is_fitted = record.components is not None and record.identity is not None
        whitening = read_whitening(folder / WHITENING_FILE) if is_fitted else None
        return cls(features, metadata, whitening, record)

    def with_whitening(self, whitening: Whitening | None, videos: int | None = None) -> "Extractor":
        """Return the finished extractor, whose record has its identity. `videos` is how many the fit was made on."""
        record = replace(self.record, identity=self._identity_with(whitening), fitted_on_videos=videos)
        return replace(self, whitening=whitening, record=record)

    def write(self, folder: Path) -> None:
        """Write the extractor into a store, in an order that a kill cannot spoil.

        In a new store the record comes first and marks the folder, and the backbone completes it. In any other the
        record comes last.
        """
        is_new = not (folder / BACKBONE_FILE).exists()
        if is_new:
            self.record.write(folder)
        if self.whitening is not None:
            write_atomically(folder / WHITENING_FILE, self.whitening.to_bytes())
        if is_new:
            write_atomically(folder / BACKBONE_FILE, serialize(self.features.backbone.state_dict(), self.metadata))
        else:
            self.record.write(folder)

    def extract(self, file: Path, device: torch.device) -> Stored:
        """Return one video as the store would hold it."""
        job = Job(str(file.absolute()), [StoredVideo(file.name, "")])
        batches = (batch.to(device) for batch in FrameReader([job], self.features.size, batch_size=32))
        broken: dict[str, str] = {}
        damaged: dict[str, str] = {}
        (videos,) = self.features.to(device).of_videos(batches, broken, damaged)
        warn_of_damage(damaged)
        if not videos:
            raise UserError(f"Cannot read {file}: {broken[job.file]}.")
        (video,) = videos
        if self.whitening is None:
            return video
        return video._replace(frames=self.whitening(video.frames).half())

    def has_identity(self, identity: str | None) -> bool:
        """Return whether `identity` stands for this extractor, as this release or an earlier one computes it."""
        if identity == self._identity_with(self.whitening):
            return True
        # Reading a backbone of format 1 fills in a `crop`. Frames do not depend on it, and a new store has none.
        without_crop = replace(self.metadata, preprocessing=replace(self.metadata.preprocessing, crop=None))
        if identity == replace(self, metadata=without_crop)._identity_with(self.whitening):
            return True
        return identity == earlier_identity(
            (tensor.numpy().tobytes() for tensor in self.features.backbone.state_dict().values()),
            self.metadata.backbone.to_json(),
            self.metadata.preprocessing.to_json(),
            self.record.pooling,
            self.whitening.digest() if self.whitening else None,
        )

    def _identity_with(self, whitening: Whitening | None) -> str:
        parts = {
            "backbone": digest(self.features.backbone.state_dict(), self.metadata),
            "pooling": self.record.pooling,
            "whitening": whitening.digest() if whitening else None,
        }
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def has_identity(location: str, identity: str | None) -> bool:
    """Return whether `location` is a store whose backbone, pooling and whitening are those of `identity`."""
    return Path(location, BACKBONE_FILE).is_file() and Extractor.of_store(Path(location)).has_identity(identity)


def warn_of_damage(damaged: Mapping[str, str]) -> None:
    """Warn of each file that lost some frames, given with what it lost."""
    for file, loss in sorted(damaged.items()):
        log.warning(f"{file} is damaged: {loss}. The rest is used.")
