"""The protocols that classify frozen features: k-NN and the quick probe."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ssl_models.core.distributed import gather_rows, on_main, process_count, process_index
from ssl_models.core.errors import UserError
from ssl_models.core.randomness import Purpose, hash_keys
from ssl_models.data.images import UNLABELLED, Images, Rows
from ssl_models.data.sources.opening import open_splits
from ssl_models.data.sources.path_lists import listed_paths
from ssl_models.data.splits.division import Division, divide
from ssl_models.data.splits.holdout import FOR_CLASSES, choose_groups
from ssl_models.data.splits.identities import places_in_runs
from ssl_models.evaluation.config import EvaluationConfig
from ssl_models.evaluation.embedder import Embedder, fill
from ssl_models.evaluation.knn import Neighbours
from ssl_models.evaluation.probe import fit_probe, label_ranks
from ssl_models.evaluation.report import percent
from ssl_models.training.earlier_run import stored_identity

log = logging.getLogger(__name__)

_BANK_ROWS_AT_ONCE = 8192


def open_classes(config: EvaluationConfig) -> tuple[Images, Images, dict[str, int]]:
    """Return the images to learn from and those to score on, and the count of copies that were left out."""
    division = divide_classes(config)
    assert division.evaluation is not None
    return division.train, division.evaluation, counted_copies(division)


def counted_copies(division: Division[Images]) -> dict[str, int]:
    return {"shared_images": division.copies} if division.copies else {}


def divide_classes(config: EvaluationConfig) -> Division[Images]:
    """Return the division whose two parts are labelled by the same classes."""
    _, train, held = open_splits(config.data)
    hold_out = partial(choose_groups, share=config.data.holdout_share, needs=FOR_CLASSES)
    division = divide(train, held, hold_out, stored_identity(config))
    train, held = division.train, division.evaluation
    if held is None:
        raise UserError(f"There is nothing to score on. {division.remedy}")
    if division.record["held_out"]:
        log.info(f"Held out to score on: {division.record['description']}.")
    if config.classes.subset is not None:
        train = listed_in(train, Path(config.classes.subset).expanduser())
    train = _labelled(train.only(np.arange(len(train))), "images to learn from have no label")
    if len(train.classes) < 2:
        raise UserError(
            f"--data {config.data.data} has fewer than 2 classes. Give each class a folder of its own, or name a "
            "table's column with --label-column, or take the classes from the files' names with --name-pattern."
        )
    train = share_of_each_class(train, config.classes.label_percent, config.run.seed)
    if (labels := held.labels_in(train.classes)).max() == UNLABELLED:
        raise UserError(
            f"The images to score on have none of the classes of --data, such as {train.classes[0]}. "
            "For unseen people, animals or products, use --protocol identities."
        )
    _refuse_unknown_classes(held, labels)
    held = _labelled(Images(held.store, held.rows, labels, train.classes), "images to score on have no label")
    log.info(f"Data: {len(train):,} images in {len(train.classes):,} classes to learn from; {len(held):,} to score on.")
    return replace(division, train=train, evaluation=held)


def _refuse_unknown_classes(held: Images, labels: Rows) -> None:
    """To leave out the images of a class that cannot be predicted would raise the score."""
    unknown = held.labels[(labels == UNLABELLED) & (held.labels != UNLABELLED)]
    if len(unknown):
        name = held.classes[unknown[0]]
        raise UserError(
            f"{len(unknown):,} image(s) to score on have a class that none to learn from has, such as {name}. "
            f"Give both the same classes, or leave those out, as with --exclude {name}."
        )


def _labelled(images: Images, lack: str) -> Images:
    kept = np.flatnonzero(images.labels != UNLABELLED)
    if 0 < len(kept) < len(images):
        log.info(f"{len(images) - len(kept):,} {lack}, and are left out.")
    return images.take(kept)


def score_knn(config: EvaluationConfig, embedder: Embedder) -> dict[str, Any]:
    """The bank streams past the queries, which the processes share, so its size costs no memory."""
    train, held, shared = open_classes(config)
    embedder.fit_to(train)
    indices, queries = embedder.collect(held)
    own_queries = queries.tensor_split(process_count())[process_index()]
    neighbours, bank_size = Neighbours(own_queries.to(embedder.device), config.classes.neighbours), 0
    for bank_indices, bank in _regroup(embedder.stream(train), _BANK_ROWS_AT_ONCE):
        neighbours.add(bank_indices, bank)
        bank_size += len(bank)
    predicted = torch.cat(
        gather_rows(neighbours.vote(torch.from_numpy(train.labels), config.classes.temperature).cpu())
    )
    hits = predicted == torch.from_numpy(held.labels)[indices]
    return {**percent("knn_top1", hits), "images": len(hits), "train_images": bank_size, **shared}


def _regroup(stream: Iterator[tuple[Tensor, Tensor]], size: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Parts of exactly `size` rows but for the last, so that ties fall the same way at any batch size."""
    waiting: list[tuple[Tensor, Tensor]] = []
    count = 0
    for part in stream:
        waiting.append(part)
        count += len(part[0])
        while count >= size:
            indices, rows = map(torch.cat, zip(*waiting, strict=True))
            yield indices[:size], rows[:size]
            waiting, count = [(indices[size:], rows[size:])], count - size
    if count:
        yield torch.cat([indices for indices, _ in waiting]), torch.cat([rows for _, rows in waiting])


def score_quick_probe(config: EvaluationConfig, embedder: Embedder) -> dict[str, Any]:
    """Only the main process holds the features."""
    train, held, shared = open_classes(config)
    embedder.fit_to(train)
    held_indices, held_features = embedder.collect(held)
    indices, features = fill(embedder.stream(train), len(train), keep=process_index() == 0)

    def fit_and_score() -> dict[str, Any]:
        learning_rates, labels = config.classes.probe_rates, torch.from_numpy(train.labels)[indices]
        probe = fit_probe(
            features,
            labels,
            len(train.classes),
            learning_rates,
            embedder.device,
            config.classes.weight_decay,
            config.run.epochs,
            config.run.seed,
        )
        wanted = torch.from_numpy(held.labels)[held_indices].to(embedder.device)
        ranks = [label_ranks(probe.logits(held_features, at), wanted).cpu() for at in range(len(learning_rates))]
        return {
            **percent("probe_top1", ranks[probe.best] <= 1),
            **percent("probe_top5", ranks[probe.best] <= 5),
            "probe_rate": learning_rates[probe.best],
            "images": len(wanted),
            "train_images": len(labels),
            "classes_learned": len(train.classes),
            **shared,
            "rates": {
                f"{learning_rate:g}": {
                    "training_loss": float(loss),
                    "probe_top1": 100 * float((found <= 1).double().mean()),
                }
                for learning_rate, loss, found in zip(learning_rates, probe.objectives, ranks, strict=True)
                if loss.isfinite()
            },
        }

    return on_main(fit_and_score)


def share_of_each_class(images: Images, percent: float, seed: int) -> Images:
    """At least one image of each class. A smaller share is part of a larger one."""
    order = np.lexsort((hash_keys(Purpose.SUBSET, seed, np.arange(len(images))), images.labels))
    wanted = np.maximum(1, np.round(np.bincount(images.labels) * percent / 100))
    return images.take(np.sort(order[places_in_runs(images.labels[order]) < wanted[images.labels[order]]]))


def listed_in(images: Images, file: Path) -> Images:
    """The images whose paths end as a line of `file` does. SimCLR's subsets list bare file names."""
    wanted = set(listed_paths(file, "--subset"))
    found: dict[str, int] = {}
    for index in range(len(images)):
        parts = images.name(index).split("/")
        for ending in wanted.intersection("/".join(parts[start:]) for start in range(len(parts))):
            if found.setdefault(ending, index) != index:
                raise UserError(f"--subset {file} lists {ending}, and several images have that name. Add its folder.")
    if missing := sorted(wanted - set(found)):
        raise UserError(f"--subset {file} lists {len(missing):,} image(s) that --data lacks, such as {missing[0]}.")
    return images.take(np.unique(list(found.values())))
