"""The linear probe and fine-tuning, as training runs that resume.

By default the classifier starts as the quick probe, and AdamW goes on from there. A random classifier would send noise
into a trained backbone (Kumar et al. 2022), and SGD's learning rates depend on the scale of the features. With SGD it
is the published protocol (Zbontar et al. 2021, section 3.1).
"""

from dataclasses import replace
from typing import Any

import torch
from accelerate import Accelerator

from ssl_models.core.distributed import local_process_count, on_main
from ssl_models.core.preprocessing import Preprocessing
from ssl_models.core.settings.data import DataConfig
from ssl_models.data.images import Images
from ssl_models.data.loading.training_data import TrainingData
from ssl_models.data.splits.division import Division
from ssl_models.data.views.centre_view import CentreView
from ssl_models.data.views.random_views import RandomViews
from ssl_models.data.views.specs import ViewSpec
from ssl_models.evaluation.backbone import BackboneWithPreprocessing
from ssl_models.evaluation.config import ClassesConfig, EvaluationConfig
from ssl_models.evaluation.embedder import DEFAULT_BATCH_SIZE_PER_PROCESS
from ssl_models.evaluation.passes import Passes
from ssl_models.evaluation.protocols.classes import copy_count_entry, divide_classes
from ssl_models.evaluation.protocols.classifier import AccuracyMonitor, Classifier, start_as_probe
from ssl_models.evaluation.protocols.supervised_settings import optimizer_settings, resolve_settings, with_warmup
from ssl_models.nn.frozen import freeze, freeze_statistics
from ssl_models.training.command.running import TrainingResult
from ssl_models.training.machine.compiling import prepare_views
from ssl_models.training.optimization.optimizers import build_optimizer
from ssl_models.training.optimization.schedules import epoch_cosine
from ssl_models.training.reporting.metrics_log import read_lines
from ssl_models.training.resuming.earlier_run import stored_identity
from ssl_models.training.run import Run


def score_by_training(
    config: EvaluationConfig, accelerator: Accelerator, network: BackboneWithPreprocessing
) -> dict[str, Any]:
    """Train a classifier on the backbone, as `config.protocol` says, and return its scores."""
    # The data comes first, because the default batch size and the name of the run's folder depend on it.
    division = divide_classes(config)
    earlier_run = stored_identity(config)
    stored_digest = earlier_run["settings"].get("weights_digest") if earlier_run else None
    network = network.fitted_to(division.train, config.data.pixels, earlier_run is not None, stored_digest)
    data = _training_data(division, config.data, network.preprocessing)
    data = replace(data, learns_labels=config.protocol == "finetune")  # A linear probe leaves the backbone as it is.
    assert data.evaluation is not None

    config = resolve_settings(config, network, data)
    optimizer_config = optimizer_settings(config.classes)
    eval_batch_size = config.network.eval_batch_size or DEFAULT_BATCH_SIZE_PER_PROCESS
    preprocessing = replace(network.preprocessing, interpolation="bilinear")
    metadata = replace(network.metadata, method=config.method, preprocessing=preprocessing)

    model = _build_classifier(config, network, len(data.train.classes))
    views = prepare_views(_training_views(config.classes, preprocessing), accelerator)
    centre_view = CentreView(preprocessing).to(accelerator.device)
    optimizer = build_optimizer(model, optimizer_config)

    with Run(accelerator, config, model, optimizer, data, metadata) as run:
        passes = Passes(model, run.loading, eval_batch_size, data.canvas_size, data.value_map)
        if _starts_as_probe(config) and run.step == 0:
            start_as_probe(model, data.train, passes, centre_view, config.run.seed)
        schedule = epoch_cosine(with_warmup(optimizer_config, run.plan.epochs), run.plan)
        monitor = AccuracyMonitor(model, data.evaluation, passes, centre_view)

        for step in run.steps(monitor):
            for batch in step.batches:
                labels = torch.from_numpy(data.train.labels[batch.indices]).to(accelerator.device, non_blocking=True)
                run.backward(views(batch).views[0], labels)
            run.optimizer_step(**schedule(step.index))
        result = run.finish()

    return {
        **on_main(lambda: _read_scores(result, config.protocol)),
        "train_images": len(data.train),
        "classes_learned": len(data.train.classes),
        **copy_count_entry(division.copies),
        "run": str(run.folder),
    }


def _training_data(division: Division[Images], config: DataConfig, preprocessing: Preprocessing) -> TrainingData:
    """Return both parts of the division, set to be decoded as `preprocessing` says, and cached if that is asked for."""
    assert division.evaluation is not None
    train = division.train
    evaluation = division.evaluation
    if config.cache_in_memory:
        train = train.in_memory(local_process_count())
        evaluation = evaluation.in_memory(local_process_count())
    return TrainingData(
        train=train,
        evaluation=evaluation,
        samples=len(train),
        value_map=preprocessing.reading,
        canvas_size=config.canvas_for(preprocessing.image_size),
        division=division,
    )


def _build_classifier(config: EvaluationConfig, network: BackboneWithPreprocessing, class_count: int) -> Classifier:
    """Return the model, with the parts of the backbone frozen that the protocol does not train."""
    if config.protocol == "linear":
        freeze(network.backbone)
    elif config.classes.freeze_batch_norm:
        freeze_statistics(network.backbone)
    return Classifier(network.backbone, network.width, class_count, standardizes=_starts_as_probe(config))


def _starts_as_probe(config: EvaluationConfig) -> bool:
    """Return whether the classifier starts as the quick probe, and not at random."""
    # An untrained backbone that learns has no features for a classifier to start from.
    has_lasting_features = config.protocol == "linear" or config.network.weights is not None
    return config.classes.optimizer == "adamw" and has_lasting_features


def _training_views(config: ClassesConfig, preprocessing: Preprocessing) -> RandomViews:
    """Return the augmentation, which makes one cropped and perhaps mirrored view of each image, in its own colours."""
    assert config.crop_area is not None
    view = ViewSpec(
        size=preprocessing.image_size, area=config.crop_area, flip=config.flip_probability, jitter=0, greyscale=0
    )
    return RandomViews([[view]], preprocessing)


def _read_scores(result: TrainingResult, protocol: str) -> dict[str, Any]:
    """Return a finished run's scores, from its log.

    PROTOCOL_top1 and PROTOCOL_top5 are those of the weights in the run's folder, which are the last unless the run
    failed. PROTOCOL_best_top1 and PROTOCOL_best_top5 are the highest of any epoch.
    """
    scores_by_step = {
        line["step"]: {name: line[f"val_{name}"] for name in ("top1", "top5", "images")}
        for line in read_lines(result.output_dir)
        if "val_top1" in line
    }
    progress: dict[str, Any] = {}
    if result.scores:
        scores_by_step[0] = result.scores["first"]
        progress = {f"{protocol}_{moment}_top1": scores["top1"] for moment, scores in result.scores.items()}
        progress["verdict"] = result.verdict
    delivered = scores_by_step[result.weights_step]
    return {
        f"{protocol}_top1": delivered["top1"],
        f"{protocol}_top5": delivered["top5"],
        f"{protocol}_best_top1": max(scores["top1"] for scores in scores_by_step.values()),
        f"{protocol}_best_top5": max(scores["top5"] for scores in scores_by_step.values()),
        **progress,
        "images": delivered["images"],
    }
