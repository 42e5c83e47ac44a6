"""What turns a store's videos into features: chosen when the store begins, and kept in it."""

import hashlib
import json
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssl_models.backbones.building import create_backbone
from ssl_models.core.errors import UserError
from ssl_models.core.migrations.stores import earlier_identity
from ssl_models.core.preprocessing import Preprocessing
from ssl_models.core.settings.fields import flag
from ssl_models.core.settings.training import BackboneConfig
from ssl_models.core.storage import write_atomically
from ssl_models.data.views.random_views import Standardize
from ssl_models.video.extraction.config import DEFAULT_WEIGHTS, ExtractionConfig
from ssl_models.video.extraction.reader import FrameBatch, FrameReader, Job
from ssl_models.video.extraction.whitening import Whitening, read_whitening
from ssl_models.video.features.store import (
    BACKBONE_FILE,
    WHITENING_FILE,
    Stored,
    StoredVideo,
    StoreRecord,
    shard_files,
)
from ssl_models.weights import start
from ssl_models.weights.files import ModelMetadata, digest, serialize
from ssl_models.weights.loading import build_backbone, read_own_weights
from ssl_models.weights.start import load_matching

log = logging.getLogger(__name__)

_STAGES = 4
_COMPONENTS, _SIZE = 1024, 224


def pool(maps: Sequence[Tensor], pooling: str) -> Tensor:
    """(N, C, H, W) maps -> (N, sum of C), by "imac" or "l3_irmac"."""
    pooled = []
    for x in maps:
        x = F.normalize(x.float())
        if pooling == "imac":
            pooled.append(F.normalize(x.amax((2, 3))))
        else:
            step = 2 * min(x.shape[2:]) // 7
            pooled.append(F.normalize(F.normalize(F.max_pool2d(x, 3 * step // 2, step)).sum((2, 3))))
    return torch.cat(pooled, 1)


class FrameFeatures(nn.Module):
    def __init__(self, backbone: Any, preprocessing: Preprocessing, pooling: str) -> None:
        super().__init__()
        self.backbone, self.standardize, self.pooling = backbone, Standardize(preprocessing), pooling
        self.size = preprocessing.image_size
        try:
            self.width = self.eval()(torch.zeros(1, 3, self.size, self.size)).shape[1]
        except (RuntimeError, AssertionError, AttributeError) as error:
            raise UserError(
                f"--weights give no four stages that --pooling {pooling} can pool at --image-size {self.size} "
                f"({error}). Use a ResNet, and for l3_irmac 128 pixels or more."
            ) from None

    @torch.no_grad()
    def forward(self, pixels: Tensor) -> Tensor:
        return pool(
            self.backbone.forward_intermediates(self.standardize(pixels), indices=_STAGES, intermediates_only=True),
            self.pooling,
        )

    def of_videos(
        self, batches: Iterable[FrameBatch], broken: dict[str, str], damaged: dict[str, str]
    ) -> Iterator[list[Stored]]:
        """For each file as it ends, its video and copies, which are none if it is added to `broken`."""
        found: dict[str, list[tuple[float, Tensor]]] = defaultdict(list)
        for batch in batches:
            for (name, time), row in zip(batch.owners, self(batch.pixels).cpu() if batch.owners else (), strict=True):
                found[name].append((time, row.half()))
            broken |= batch.broken
            damaged |= batch.damaged
            for job in batch.ended:
                videos = []
                for entry, own in ((entry, found.pop(entry.id, [])) for entry in job.entries):
                    if job.file not in broken:
                        times, rows = zip(*own, own[-1], strict=True)  # The authors' features end on a repeat.
                        checksum, modified = batch.versions[job.file]
                        dated = entry._replace(checksum=checksum, modified=modified)
                        videos.append(Stored(dated, torch.stack(rows), torch.tensor(times)))
                if not all(video.frames.isfinite().all() for video in videos):
                    broken[job.file], videos = "the backbone gives features that are not finite", []
                yield videos


@dataclass(frozen=True)
class Extractor:
    features: FrameFeatures
    description: ModelMetadata
    whitening: Whitening | None
    """None until it is fitted, or always if the record has no components."""
    record: StoreRecord

    @classmethod
    def of_store(cls, folder: Path) -> "Extractor":
        record, (file, tensors, description) = StoreRecord.read(folder), read_own_weights(folder / BACKBONE_FILE)
        features = FrameFeatures(build_backbone(file, tensors, description), description.preprocessing, record.pooling)
        is_fitted = record.components is not None and record.identity is not None
        return cls(features, description, read_whitening(folder / WHITENING_FILE) if is_fitted else None, record)

    def with_whitening(self, whitening: Whitening | None, videos: int | None = None) -> "Extractor":
        backbone = digest(self.features.backbone.state_dict(), self.description)
        identity = _identity(backbone, self.record.pooling, whitening.digest() if whitening else None)
        return replace(
            self, whitening=whitening, record=replace(self.record, identity=identity, fitted_on_videos=videos)
        )

    def write(self, folder: Path) -> None:
        """A first record marks the folder, and the backbone then completes a new store. A later record comes last."""
        is_new = not (folder / BACKBONE_FILE).exists()
        if is_new:
            self.record.write(folder)
        if self.whitening is not None:
            write_atomically(folder / WHITENING_FILE, self.whitening.to_bytes())
        if is_new:
            write_atomically(folder / BACKBONE_FILE, serialize(self.features.backbone.state_dict(), self.description))
        else:
            self.record.write(folder)

    def extract(self, file: Path, device: torch.device) -> Stored:
        """One video, as the store would hold it."""
        reader = FrameReader([Job(str(file.absolute()), [StoredVideo(file.name, "")])], self.features.size, 32)
        broken, damaged = dict[str, str](), dict[str, str]()
        (videos,) = self.features.to(device).of_videos((batch.to(device) for batch in reader), broken, damaged)
        warn_of_damage(damaged)
        if not videos:
            raise UserError(f"Cannot read {file}: {next(iter(broken.values()))}.")
        return (
            videos[0] if self.whitening is None else videos[0]._replace(frames=self.whitening(videos[0].frames).half())
        )


def has_identity(location: str, identity: str | None) -> bool:
    """Whether `location` is a store whose backbone, pooling and whitening are those that `identity` stands for."""
    if not Path(location, BACKBONE_FILE).is_file():
        return False
    extractor = Extractor.of_store(Path(location))
    tensors = extractor.features.backbone.state_dict()
    description = extractor.description
    pooling = extractor.record.pooling
    whitening = extractor.whitening.digest() if extractor.whitening else None
    return identity == _identity(digest(tensors, description), pooling, whitening) or identity == earlier_identity(
        (tensor.numpy().tobytes() for tensor in tensors.values()),
        description.backbone.to_json(),
        description.preprocessing.to_json(),
        pooling,
        whitening,
    )


def _identity(backbone: str, pooling: str, whitening: str | None) -> str:
    parts = {"backbone": backbone, "pooling": pooling, "whitening": whitening}
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def warn_of_damage(damaged: Mapping[str, str]) -> None:
    for file, loss in sorted(damaged.items()):
        log.warning(f"{file} is damaged: {loss}. The rest is used.")


def begin_store(config: ExtractionConfig, folder: Path) -> None:
    """Choose the extractor of a new store, or check the settings against an earlier one's."""
    if (folder / BACKBONE_FILE).exists() or shard_files(folder):
        return _check_unchanged(config, folder)
    if config.like is None:
        return _new_extractor(config).write(folder)
    other = Extractor.of_store(Path(config.like).expanduser())
    if other.record.identity is None:
        raise UserError(f"--like is {config.like}, whose extraction has not finished.")
    replace(other, record=replace(other.record, folders={}, unreadable={}, keeps_whitening=True)).write(folder)


def _new_extractor(config: ExtractionConfig) -> Extractor:
    whitening = None if config.pca is None else read_whitening(Path(config.pca).expanduser())
    weights, size, pooling = (
        start.read_starting_weights(config.weights or DEFAULT_WEIGHTS),
        config.image_size or _SIZE,
        config.pooling or "imac",
    )
    if weights.preprocessing and weights.preprocessing.values:
        raise UserError(f"--weights {weights.location} were not trained on 8-bit RGB, as videos are. Give others.")
    spec = start.choose_backbone(BackboneConfig(backbone=config.backbone), weights, size, dense=False)
    preprocessing, backbone = start.choose_preprocessing(weights, size), create_backbone(spec)
    load_matching(backbone, weights, preprocessing, whole=True)
    features = FrameFeatures(backbone, preprocessing, pooling)
    offered = features.width if whitening is None else len(whitening.variances)
    components = config.pca_components or (min(_COMPONENTS, offered) if whitening is None else offered)
    if components > offered:
        raise UserError(f"--pca-components is {components:,}, and there are only {offered:,}.")
    description = ModelMetadata(method="", backbone=spec, prefix="", preprocessing=preprocessing)
    record = StoreRecord(
        weights=weights.location,
        backbone_digest=digest(backbone.state_dict(), description),
        image_size=size,
        pooling=pooling,
        components=None if config.whiten is False else components,
    )
    extractor = Extractor(features, description, None, record)
    if whitening is None:
        return extractor.with_whitening(None) if config.whiten is False else extractor
    if len(whitening.mean) != features.width:
        raise UserError(f"--pca is for {len(whitening.mean):,} values a frame, and --weights give {features.width:,}.")
    log.info(
        f"{config.pca} suits only the weights and pooling that it was fitted on. The paper's are resnet50.tv_in1k."
    )
    return extractor.with_whitening(
        Whitening(whitening.mean, whitening.axes[:, :components], whitening.variances[:components])
    )


def _check_unchanged(config: ExtractionConfig, folder: Path) -> None:
    record = StoreRecord.read(folder)
    stored = {"image_size": record.image_size, "pooling": record.pooling, "pca_components": record.components}
    stored["whiten"] = record.components is not None
    changed = [name for name, value in stored.items() if getattr(config, name) not in (None, value)]
    if config.like is not None:
        other = StoreRecord.read(Path(config.like).expanduser()).identity
        if other != record.identity and not has_identity(str(folder), other):
            changed.append("like")
    if config.pca is not None:
        own, given = Extractor.of_store(folder).whitening, read_whitening(Path(config.pca).expanduser())
        changed += [] if own is not None and torch.equal(own.mean, given.mean) else ["pca"]
    # A name gives the same weights again, and is not fetched to prove it. A run's folder may have trained on.
    if config.weights is not None and (config.weights != record.weights or Path(config.weights).is_absolute()):
        again = _new_extractor(replace(config, image_size=record.image_size, pca=None, pca_components=None))
        if (
            digest(again.features.backbone.state_dict(), again.description, record.backbone_digest)
            != record.backbone_digest
        ):
            changed.append("weights")
    if changed:
        raise UserError(
            f"The store in {folder} was made with another {' and '.join(map(flag, changed))}, and features cannot be "
            "mixed. Leave that out, or give another --output-dir."
        )
