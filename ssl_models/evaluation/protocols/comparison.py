"""Several networks on the same data: their scores, sizes and speeds in one table."""

from collections.abc import Callable
from dataclasses import replace
from statistics import median
from time import perf_counter
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor

from ssl_models.core.distributed import on_main
from ssl_models.core.outputs import write_report
from ssl_models.data.loading.batches import ImageBatch
from ssl_models.evaluation.config import EvaluationConfig
from ssl_models.evaluation.embedder import Embedder, open_network
from ssl_models.evaluation.report import FORMAT_VERSION, print_table, shown
from ssl_models.training.hardware import release_memory

_MAIN_SCORES = {"knn_top1": "k-NN", "probe_top1": "top-1", "identity_top1": "top-1", "identity_map": "mAP"}
_MAIN_SCORES |= {"dense_miou": "mIoU"}


class _TimedEmbedder(Embedder):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.speeds: list[float] = []
        """Images a second in each batch, from decoded pixels to features."""

    def features(self, batch: ImageBatch) -> Tensor:
        return self._timed(super().features, batch)

    def maps(self, batch: ImageBatch) -> Tensor:
        return self._timed(super().maps, batch)

    def _timed(self, measure: Callable[[ImageBatch], Tensor], batch: ImageBatch) -> Tensor:
        began, rows = perf_counter(), measure(batch)
        if self.device.type != "cpu":
            torch.accelerator.synchronize()
        self.speeds.append(len(batch) / (perf_counter() - began))
        return rows


def compare(
    config: EvaluationConfig, accelerator: Accelerator, score: Callable[[EvaluationConfig, Embedder], dict[str, Any]]
) -> dict[str, Any]:
    """Returns what --json holds. The flags that give a backbone's form apply to the first network alone."""
    others = replace(config.network, backbone=None, small_stem=None, output_stride=None)
    networks = [open_network(x) for x in (config.network, *(replace(others, weights=x) for x in config.more_weights))]
    names, rows = [config.network.weights or f"untrained {config.network.backbone}", *config.more_weights], []
    while networks:  # All are opened first, so that a mistyped name costs no time.
        network = networks.pop(0)
        embedder = _TimedEmbedder(accelerator, network, config.data, config.run.batch_size)
        scores = score(config, embedder)
        network = embedder.network
        size = {"parameters": sum(x.numel() for x in network.backbone.parameters()), "feature_width": network.width}
        rows.append({**network.summary(), **size, "images_per_second": median(embedder.speeds or [0]), **scores})
        del network, embedder
        release_memory()
    return on_main(lambda: _report(config, names, rows))


def _report(config: EvaluationConfig, names: list[str], rows: list[dict[str, Any]]) -> dict[str, Any]:
    scores = [name for name in _MAIN_SCORES if name in rows[0]]
    print_table(
        ["weights", *(_MAIN_SCORES[name] for name in scores), "size", "input", "images/s"],
        [
            [
                name,
                *(shown(row, score) for score in scores),
                f"{row['parameters'] / 1e6:,.1f} M",
                str(row["image_size"]),
                f"{row['images_per_second']:,.0f}"
                if row["images_per_second"] >= 10
                else f"{row['images_per_second']:.2g}",
            ]
            for name, row in sorted(zip(names, rows, strict=True), key=lambda pair: -pair[1][scores[0]])
        ],
    )
    document = {"format_version": FORMAT_VERSION, "protocol": config.protocol, "networks": rows}
    write_report(config.json, document)
    return document
