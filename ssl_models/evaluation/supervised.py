"""The published linear probe and fine-tuning (Zbontar et al. 2021, section 3.1), as runs that resume."""

import hashlib
import json
import logging
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import Tensor, nn

from ssl_models.config.optimizer import PretrainingOptimizerConfig
from ssl_models.data.batches import ImageBatch
from ssl_models.data.images import Images
from ssl_models.data.training_data import TrainingData
from ssl_models.data.views import CentreView, RandomViews, ViewSpec
from ssl_models.distributed import local_process_count, on_main
from ssl_models.errors import UserError
from ssl_models.evaluation.classes import open_classes
from ssl_models.evaluation.config import EvaluationConfig
from ssl_models.evaluation.embedder import DEFAULT_BATCH, Network
from ssl_models.evaluation.passes import Measure, Passes
from ssl_models.evaluation.probe import label_ranks
from ssl_models.nn.frozen import freeze
from ssl_models.training.compiling import prepare_views
from ssl_models.training.earlier_run import shaping_settings
from ssl_models.training.monitor import Monitor
from ssl_models.training.optimizers import build_optimizer
from ssl_models.training.plan import usual_batch_size
from ssl_models.training.reporting import read_lines
from ssl_models.training.run import Run
from ssl_models.training.schedules import epoch_cosine

log = logging.getLogger(__name__)

_PUBLISHED: dict[str, dict[str, Any]] = {
    "linear": {"epochs": 100, "learning_rate": 0.3, "weight_decay": 1e-6},
    "finetune": {"epochs": 20, "learning_rate": 0.5, "weight_decay": 0.0},
}
_BATCH_SIZE = 256


class Classifier(nn.Module):
    def __init__(self, backbone: nn.Module, width: int, classes: int) -> None:
        super().__init__()
        self.backbone, self.classifier = backbone, nn.Linear(width, classes)
        nn.init.normal_(self.classifier.weight, std=0.01)
        nn.init.zeros_(self.classifier.bias)

    def logits(self, images: Tensor) -> Tensor:
        return self.classifier(self.backbone(images))

    def forward(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {"loss": F.cross_entropy(self.logits(images).to(images.dtype), labels)}


class _Accuracy(Monitor):
    """`ranks` gives the place of each image's own class among its logits."""

    def __init__(self, passes: Passes, images: Images, ranks: Measure) -> None:
        self._collect, self._classes = partial(passes.collect, images, ranks), len(images.classes)

    def end_epoch(self, epochs: int, is_last: bool) -> dict[str, float]:
        found = self._collect()[1]
        accuracies = {f"val_top{k}": 100 * float((found <= k).double().mean()) for k in (1, 5)}
        return {"val_images": len(found), "val_classes": self._classes, **accuracies}


def score_by_training(config: EvaluationConfig, accelerator: Accelerator, network: Network) -> dict[str, Any]:
    train, held, shared = open_classes(config)
    network = network.fitted_to(train, config.data.pixels)
    train, held = (images.read_as(network.description.preprocessing.values) for images in (train, held))
    if config.data.cache_in_memory:
        train, held = (images.in_memory(local_process_count()) for images in (train, held))
    canvas_size = config.data.canvas_for(network.description.preprocessing.image_size)
    data = TrainingData(train=train, evaluation=held, samples=len(train), canvas_size=canvas_size)
    config = _resolve(config, network, data)
    config = replace(config, data=replace(config.data, canvas_size=canvas_size))
    settings, device = config.classes, accelerator.device
    preprocessing = replace(network.description.preprocessing, interpolation="bilinear")
    description = replace(network.description, method=config.method, preprocessing=preprocessing)

    is_linear = config.protocol == "linear"
    model = Classifier(freeze(network.backbone) if is_linear else network.backbone, network.width, len(train.classes))
    sgd = PretrainingOptimizerConfig(
        optimizer="sgd",
        base_learning_rate=settings.base_learning_rate,
        backbone_learning_rate=None if is_linear else settings.backbone_learning_rate,
        weight_decay=settings.weight_decay,
    )
    spec = ViewSpec(
        size=preprocessing.image_size, area=settings.crop_area, flip=settings.flip_probability, jitter=0, greyscale=0
    )
    views, centre = (
        prepare_views(RandomViews([[spec]], preprocessing), accelerator),
        CentreView(preprocessing).to(device),
    )

    def labels(images: Images, batch: ImageBatch) -> Tensor:
        return torch.from_numpy(images.labels[batch.indices]).to(device, non_blocking=True)

    def ranks(batch: ImageBatch) -> Tensor:
        images = centre(batch)
        with accelerator.autocast():
            return label_ranks(model.logits(images), labels(held, batch))

    with Run(accelerator, config, model, build_optimizer(model, sgd), data, description) as run:
        passes = Passes(model, run.loading, config.network.eval_batch_size or DEFAULT_BATCH, canvas_size)
        schedule = epoch_cosine(sgd, run.plan)
        for step in run.steps(_Accuracy(passes, held, ranks)):
            for batch in step.batches:
                run.backward(views(batch).views[0], labels(train, batch))
            run.optimizer_step(**schedule(step.index))
        run.finish()
    counts = {"train_images": len(train), "classes_learned": len(train.classes), **shared}
    return {**on_main(lambda: _scores(run.folder, config.protocol)), **counts, "run": str(run.folder)}


def _resolve(config: EvaluationConfig, network: Network, data: TrainingData) -> EvaluationConfig:
    published, run, settings = _PUBLISHED[config.protocol], config.run, config.classes
    config = replace(
        config,
        weights_digest=network.digest(config.weights_digest),
        network=network.config,
        run=replace(
            run,
            epochs=run.epochs or (None if run.max_steps else published["epochs"]),
            batch_size=run.batch_size or usual_batch_size(len(data.train), _BATCH_SIZE),
        ),
        classes=replace(
            settings,
            subset=settings.subset and str(Path(settings.subset).expanduser().absolute()),
            base_learning_rate=settings.base_learning_rate or published["learning_rate"],
            weight_decay=published["weight_decay"] if settings.weight_decay is None else settings.weight_decay,
        ),
    )
    if config.output.output_dir is not None or config.output.resume is not None:
        return config
    if config.output.extend:
        raise UserError("--extend needs the --output-dir of the run to make longer.")
    # Other weights, data or settings get another folder, so that comparing them needs no flag.
    return replace(config, output=replace(config.output, output_dir=f"runs/{config.protocol}-{_digest(config, data)}"))


def _digest(config: EvaluationConfig, data: TrainingData) -> str:
    identity = [shaping_settings(config), on_main(data.fingerprints)]
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:8]


def _scores(folder: Path, protocol: str) -> dict[str, float]:
    epochs = [line for line in read_lines(folder) if "val_top1" in line]
    return {
        **{f"{protocol}_top{k}": epochs[-1][f"val_top{k}"] for k in (1, 5)},
        **{f"{protocol}_best_top{k}": max(line[f"val_top{k}"] for line in epochs) for k in (1, 5)},
        "images": epochs[-1]["val_images"],
    }
