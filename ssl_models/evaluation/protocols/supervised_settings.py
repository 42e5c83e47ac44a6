"""The defaults of the linear probe and of fine-tuning, which depend on the optimizer, the backbone and the data."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from ssl_models.core.distributed import on_main
from ssl_models.core.errors import UserError
from ssl_models.core.settings.fields import filled, flag
from ssl_models.core.settings.optimizer import TOO_HIGH_FOR_ADAM, PretrainingOptimizerConfig
from ssl_models.core.settings.resolution import shaping_settings
from ssl_models.data.loading.training_data import TrainingData
from ssl_models.evaluation.backbone import BackboneWithPreprocessing
from ssl_models.evaluation.config import ClassesConfig, EvaluationConfig
from ssl_models.nn.frozen import has_batch_norm
from ssl_models.training.plan import usual_batch_size

_DEFAULT_EPOCHS = {"linear": 100, "finetune": 20}
_DEFAULT_BATCH_SIZE = 256

_SGD_DEFAULTS: dict[str, dict[str, Any]] = {
    "linear": {"base_learning_rate": 0.3, "weight_decay": 1e-6},
    "finetune": {"base_learning_rate": 0.5, "backbone_learning_rate": 0.005, "weight_decay": 0.0},
}
"""The published settings (Zbontar et al. 2021, section 3.1)."""
_SGD_CROP_AREA = (0.08, 1.0)

_ADAMW_DEFAULTS: dict[str, Any] = {"base_learning_rate": 1e-3, "weight_decay": 0.01, "crop_area": (0.5, 1.0)}
_ADAMW_BACKBONE_RATE = 5e-5
_TOO_HIGH_FOR_A_TRAINED_BACKBONE = 1e-3
_ADAMW_WARMUP_SHARE = 0.1


def resolve_settings(
    config: EvaluationConfig, network: BackboneWithPreprocessing, data: TrainingData
) -> EvaluationConfig:
    """Return the settings that the run stores, with every unset one filled in. All processes must call this."""
    classes = _with_optimizer_defaults(config.classes, config.protocol, network)
    if classes.subset:
        classes = replace(classes, subset=str(Path(classes.subset).expanduser().absolute()))

    default_epochs = None if config.run.max_steps else _DEFAULT_EPOCHS[config.protocol]
    run = replace(
        config.run,
        epochs=config.run.epochs or default_epochs,
        batch_size=config.run.batch_size or usual_batch_size(len(data.train), _DEFAULT_BATCH_SIZE),
    )
    weights_digest = network.digest(config.weights_digest)
    config = replace(config, weights_digest=weights_digest, network=network.config, run=run, classes=classes)

    if config.output.output_dir is None and config.output.resume is None:
        config = replace(config, output=replace(config.output, output_dir=_default_folder(config, data)))
    # The default folder's name is a digest of the settings before this one is filled in.
    return replace(config, data=replace(config.data, canvas_size=data.canvas_size))


def optimizer_settings(config: ClassesConfig) -> PretrainingOptimizerConfig:
    """Return the resolved settings of the optimizer, in the form that `build_optimizer` takes."""
    return PretrainingOptimizerConfig(
        optimizer=config.optimizer,
        base_learning_rate=config.base_learning_rate,
        backbone_learning_rate=config.backbone_learning_rate,
        weight_decay=config.weight_decay,
    )


def with_warmup(config: PretrainingOptimizerConfig, epochs: float) -> PretrainingOptimizerConfig:
    """Return the settings with a warm-up for AdamW, in a run of this many `epochs`. SGD has none.

    Adam's first steps move every weight by the whole learning rate, however small its gradient is.
    """
    if config.optimizer == "sgd":
        return config
    return replace(config, warmup_epochs=_ADAMW_WARMUP_SHARE * epochs)


def _with_optimizer_defaults(config: ClassesConfig, protocol: str, network: BackboneWithPreprocessing) -> ClassesConfig:
    is_trained = network.config.weights is not None
    has_statistics = has_batch_norm(network.backbone)
    if config.freeze_batch_norm and not has_statistics:
        raise UserError("--freeze-batch-norm has no effect on a backbone without BatchNorm. Leave it out.")
    if config.optimizer == "sgd":
        return filled(config, crop_area=_SGD_CROP_AREA, **_SGD_DEFAULTS[protocol])

    if config.optimizer is None:
        _refuse_rates_meant_for_sgd(config, is_trained)
    config = filled(config, optimizer="adamw", **_ADAMW_DEFAULTS)
    if protocol == "linear":
        return config
    backbone_rate = _ADAMW_BACKBONE_RATE if is_trained else config.base_learning_rate
    return filled(config, backbone_learning_rate=backbone_rate, freeze_batch_norm=is_trained and has_statistics)


def _refuse_rates_meant_for_sgd(config: ClassesConfig, is_trained: bool) -> None:
    """Refuse a learning rate that would ruin the network with AdamW, for a user who has named no optimizer."""
    limits = {
        "base_learning_rate": TOO_HIGH_FOR_ADAM,
        "backbone_learning_rate": _TOO_HIGH_FOR_A_TRAINED_BACKBONE if is_trained else TOO_HIGH_FOR_ADAM,
    }
    for name, limit in limits.items():
        rate = getattr(config, name)
        if rate is not None and rate >= limit:
            raise UserError(
                f"{flag(name)} {rate:g} suits SGD, and is far too high for AdamW, the default. Give one below "
                f"{limit:g}, or name the optimizer that you mean: --optimizer sgd is the published protocol."
            )


def _default_folder(config: EvaluationConfig, data: TrainingData) -> str:
    """Return a folder that differs for other weights, data or settings, so that comparing them needs no flag."""
    if config.output.extend:
        raise UserError("--extend needs the --output-dir of the run to make longer.")
    identity = [shaping_settings(config), on_main(data.fingerprints)]
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
    return f"runs/{config.protocol}-{digest[:8]}"
