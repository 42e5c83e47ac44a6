"""The linear probe and fine-tuning, as runs that resume.

By default the classifier starts as the quick probe, and AdamW goes on from there. A random classifier would send noise
into a trained backbone (Kumar et al. 2022), and SGD's learning rates depend on the scale of the features. With SGD it
is the published protocol (Zbontar et al. 2021, section 3.1).
"""

import hashlib
import json
import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor

from ssl_models.core.distributed import gather_rows, local_process_count, on_main
from ssl_models.core.errors import UserError
from ssl_models.core.settings.fields import filled, flag
from ssl_models.core.settings.optimizer import TOO_HIGH_FOR_ADAM, PretrainingOptimizerConfig
from ssl_models.data.images import Images
from ssl_models.data.loading.batches import ImageBatch
from ssl_models.data.loading.training_data import TrainingData
from ssl_models.data.views.random_views import CentreView, RandomViews, ViewSpec
from ssl_models.evaluation.config import ClassesConfig, EvaluationConfig
from ssl_models.evaluation.embedder import DEFAULT_BATCH, Network
from ssl_models.evaluation.passes import Passes
from ssl_models.evaluation.probe import fit_probe
from ssl_models.evaluation.protocols.classes import counted_copies, divide_classes, share_of_each_class
from ssl_models.evaluation.protocols.classifier import AccuracyMonitor, Classifier
from ssl_models.nn.frozen import freeze, freeze_statistics, has_batch_norm
from ssl_models.training.command import TrainingResult
from ssl_models.training.compiling import prepare_views
from ssl_models.training.earlier_run import shaping_settings, stored_identity
from ssl_models.training.optimizers import build_optimizer
from ssl_models.training.plan import Plan, usual_batch_size
from ssl_models.training.reporting import read_lines
from ssl_models.training.run import Run
from ssl_models.training.schedules import epoch_cosine

log = logging.getLogger(__name__)

_EPOCHS = {"linear": 100, "finetune": 20}
_BATCH_SIZE = 256
_FOR_SGD: dict[str, dict[str, Any]] = {
    "linear": {"base_learning_rate": 0.3, "weight_decay": 1e-6},
    "finetune": {"base_learning_rate": 0.5, "backbone_learning_rate": 0.005, "weight_decay": 0.0},
}
_ADAMW_RATE = 1e-3
_ADAMW_BACKBONE_RATE = 5e-5
_HIGHEST_ADAMW_BACKBONE_RATE = 1e-3
_ADAMW_WARMUP_SHARE = 0.1
_MOST_IMAGES_FOR_THE_START = 50_000


def score_by_training(config: EvaluationConfig, accelerator: Accelerator, network: Network) -> dict[str, Any]:
    division = divide_classes(config)
    assert division.evaluation is not None
    train, held = division.train, division.evaluation
    shared = counted_copies(division)
    network = network.fitted_to(train, config.data.pixels, has_begun=stored_identity(config) is not None)
    train, held = (images.read_as(network.description.preprocessing.reading) for images in (train, held))
    if config.data.cache_in_memory:
        train, held = (images.in_memory(local_process_count()) for images in (train, held))
    canvas_size = config.data.canvas_for(network.description.preprocessing.image_size)
    data = TrainingData(train=train, evaluation=held, samples=len(train), canvas_size=canvas_size, division=division)
    config = _resolve(config, network, data)
    config = replace(config, data=replace(config.data, canvas_size=canvas_size))
    settings, device = config.classes, accelerator.device
    preprocessing = replace(network.description.preprocessing, interpolation="bilinear")
    description = replace(network.description, method=config.method, preprocessing=preprocessing)

    is_linear = config.protocol == "linear"
    if is_linear:
        freeze(network.backbone)
    elif settings.freeze_batch_norm:
        freeze_statistics(network.backbone)
    # An untrained backbone that learns has no features for a classifier to start from.
    starts_as_probe = settings.optimizer == "adamw" and (is_linear or config.network.weights is not None)
    model = Classifier(network.backbone, network.width, len(train.classes), standardizes=starts_as_probe)
    optimizing = PretrainingOptimizerConfig(
        optimizer=settings.optimizer,
        base_learning_rate=settings.base_learning_rate,
        backbone_learning_rate=settings.backbone_learning_rate,
        weight_decay=settings.weight_decay,
    )
    assert settings.crop_area is not None
    spec = ViewSpec(
        size=preprocessing.image_size, area=settings.crop_area, flip=settings.flip_probability, jitter=0, greyscale=0
    )
    views = prepare_views(RandomViews([[spec]], preprocessing), accelerator)
    centre = CentreView(preprocessing).to(device)

    with Run(accelerator, config, model, build_optimizer(model, optimizing), data, description) as run:
        passes = Passes(model, run.loading, config.network.eval_batch_size or DEFAULT_BATCH, canvas_size)
        if starts_as_probe and run.step == 0:
            _start_as_probe(model, train, passes, centre, config.run.seed)
        schedule = epoch_cosine(_with_warmup(optimizing, run.plan), run.plan)
        for step in run.steps(AccuracyMonitor(model, held, passes, centre)):
            for batch in step.batches:
                labels = torch.from_numpy(train.labels[batch.indices]).to(device, non_blocking=True)
                run.backward(views(batch).views[0], labels)
            run.optimizer_step(**schedule(step.index))
        result = run.finish()
    counts = {"train_images": len(train), "classes_learned": len(train.classes), **shared}
    return {**on_main(lambda: _scores(result, config.protocol)), **counts, "run": str(run.folder)}


def _with_warmup(optimizing: PretrainingOptimizerConfig, plan: Plan) -> PretrainingOptimizerConfig:
    """Adam's first steps move every weight by the whole learning rate, however small its gradient is."""
    if optimizing.optimizer == "sgd":
        return optimizing
    return replace(optimizing, warmup_epochs=_ADAMW_WARMUP_SHARE * plan.epochs)


@torch.no_grad()
def _start_as_probe(
    model: Classifier, train: Images, passes: Passes, prepare: Callable[[ImageBatch], Tensor], seed: int
) -> None:
    """Make the model's classifier the quick probe of its backbone. All processes call it."""

    def embed(batch: ImageBatch) -> Tensor:
        images = prepare(batch)
        with passes.loading.autocast():
            return model.backbone(images)

    log.info("The classifier starts as a linear probe on the frozen features.")
    images = share_of_each_class(train, min(100, 100 * _MOST_IMAGES_FOR_THE_START / len(train)), seed)
    indices, features = passes.collect(images, embed)
    if not features.isfinite().all():
        raise UserError("The features are not finite. Under fp16, use bf16 or float32; else --weights are damaged.")
    scale = float(features.var(0, correction=0).mean().sqrt()) or 1.0
    labels = torch.from_numpy(images.labels)[indices]
    probe = fit_probe(features, labels, len(train.classes), ClassesConfig.probe_rates, passes.loading.device, seed=seed)
    start = {
        "standardize.mean": probe.mean,
        "standardize.scale": torch.tensor(scale),
        "classifier.weight": probe.weights[probe.best].T * scale,
        "classifier.bias": probe.biases[probe.best],
    }
    own = model.state_dict()
    for name, values in start.items():
        of_main_process = gather_rows(values.cpu().flatten())[0]  # Devices may round differently.
        own[name].copy_(of_main_process.view(values.shape))


def _with_defaults(settings: ClassesConfig, protocol: str, network: Network) -> ClassesConfig:
    """Fill in the settings that depend on the optimizer."""
    is_trained = network.config.weights is not None
    has_statistics = has_batch_norm(network.backbone)
    if settings.freeze_batch_norm and not has_statistics:
        raise UserError("--freeze-batch-norm has no effect on a backbone without BatchNorm. Leave it out.")
    if settings.optimizer == "sgd":
        return filled(settings, crop_area=(0.08, 1.0), **_FOR_SGD[protocol])
    if settings.optimizer is None:
        _refuse_rates_for_sgd(settings, is_trained)
    settings = filled(
        settings, optimizer="adamw", base_learning_rate=_ADAMW_RATE, weight_decay=0.01, crop_area=(0.5, 1.0)
    )
    if protocol == "linear":
        return settings
    backbone_rate = _ADAMW_BACKBONE_RATE if is_trained else settings.base_learning_rate
    return filled(settings, backbone_learning_rate=backbone_rate, freeze_batch_norm=is_trained and has_statistics)


def _refuse_rates_for_sgd(settings: ClassesConfig, is_trained: bool) -> None:
    limits = {
        "base_learning_rate": TOO_HIGH_FOR_ADAM,
        "backbone_learning_rate": _HIGHEST_ADAMW_BACKBONE_RATE if is_trained else TOO_HIGH_FOR_ADAM,
    }
    for name, limit in limits.items():
        rate = getattr(settings, name)
        if rate is not None and rate >= limit:
            raise UserError(
                f"{flag(name)} {rate:g} suits SGD, and is far too high for AdamW, the default. Give one below "
                f"{limit:g}, or name the optimizer that you mean: --optimizer sgd is the published protocol."
            )


def _resolve(config: EvaluationConfig, network: Network, data: TrainingData) -> EvaluationConfig:
    run = config.run
    settings = _with_defaults(config.classes, config.protocol, network)
    config = replace(
        config,
        weights_digest=network.digest(config.weights_digest),
        network=network.config,
        run=replace(
            run,
            epochs=run.epochs or (None if run.max_steps else _EPOCHS[config.protocol]),
            batch_size=run.batch_size or usual_batch_size(len(data.train), _BATCH_SIZE),
        ),
        classes=replace(settings, subset=settings.subset and str(Path(settings.subset).expanduser().absolute())),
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


def _scores(result: TrainingResult, protocol: str) -> dict[str, Any]:
    """The plain keys are those of the weights in the run's folder, which are the last unless the run failed."""
    by_step = {
        line["step"]: {name: line[f"val_{name}"] for name in ("top1", "top5", "images")}
        for line in read_lines(result.output_dir)
        if "val_top1" in line
    }
    verdict: dict[str, Any] = {}
    if result.scores:
        by_step[0] = result.scores["first"]
        verdict = {f"{protocol}_{when}_top1": scores["top1"] for when, scores in result.scores.items()}
        verdict["verdict"] = result.verdict
    delivered = by_step[result.weights_step]
    return {
        **{f"{protocol}_{name}": delivered[name] for name in ("top1", "top5")},
        **{f"{protocol}_best_{name}": max(x[name] for x in by_step.values()) for name in ("top1", "top5")},
        **verdict,
        "images": delivered["images"],
    }
