"""Setting up a pretraining run: its data, and a backbone that fits the data."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from torch import nn

from ssl_models.backbones.building import create_backbone
from ssl_models.backbones.features import prepare_for_dense_training, prepare_for_pooled_training
from ssl_models.backbones.spec import BackboneSpec
from ssl_models.core.distributed import process_count
from ssl_models.core.errors import UserError
from ssl_models.core.preprocessing import Preprocessing, PreprocessingName, ValueMap
from ssl_models.core.settings.fields import filled, flag, flatten
from ssl_models.core.settings.pretraining import PretrainingConfig, ViewChangesConfig
from ssl_models.data.loading.training_data import TrainingData, training_data
from ssl_models.data.pixels.value_survey import fit_to_data
from ssl_models.data.splits.identities import PairRule
from ssl_models.data.splits.pretraining import open_and_divide
from ssl_models.pretraining.adapting import freeze_as_asked, refuse_unasked_lars, with_defaults_for_trained_weights
from ssl_models.pretraining.run_size import count_steps, sized_for
from ssl_models.training.machine.hardware import choose_device_type
from ssl_models.training.resuming.earlier_run import stored_identity
from ssl_models.training.saving.training_images import checksums_learned_by
from ssl_models.training.saving.untraced_runs import refuse_untraced_runs
from ssl_models.weights import start
from ssl_models.weights.files import ModelMetadata
from ssl_models.weights.start import StartingWeights

log = logging.getLogger(__name__)

P = TypeVar("P", bound=PretrainingConfig)


@dataclass(frozen=True, kw_only=True)
class Setup(Generic[P]):
    """What a pretraining script builds its model and its run from."""

    config: P
    """The settings, with the defaults that depend on the data and the weights filled in. Give this one to `Run`."""

    data: TrainingData
    """The images to train on, and those to score on."""

    backbone: nn.Module
    """A network without a classifier. It has random weights until `load_weights`, and is frozen as far as asked."""

    width: int
    """The number of its features."""

    metadata: ModelMetadata
    """What is stored with the weights. It says that the model keeps the backbone in its attribute `backbone`."""

    starting_weights: StartingWeights | None
    """What --weights names."""

    @property
    def preprocessing(self) -> Preprocessing:
        """How the data's pixels become the backbone's input."""
        return self.metadata.preprocessing

    def load_weights(self, model: nn.Module, heads: Sequence[str] = ()) -> None:
        """Load any --weights into the backbone, and into those of the model's attributes `heads` that they fit."""
        if self.starting_weights is None:
            return
        start.load_matching(self.backbone, self.starting_weights, self.preprocessing)
        loaded_heads = []
        for name in heads:
            head = getattr(model, name)
            if head is not None and start.load_if_whole(head, self.starting_weights, f"{name}."):
                loaded_heads.append(name)
        if loaded_heads:
            log.info(f"They also gave the {' and '.join(loaded_heads)}.")


def set_up(
    config: P,
    image_size: int,
    *,
    citation: str = "",
    dense_sizes: Sequence[int] = (),
    default_backbone: str = start.DEFAULT_BACKBONE,
    whole_patches: bool = False,
    pair_rule: PairRule | None = None,
    preprocessing_name: PreprocessingName | None = None,
    value_map: ValueMap | None = None,
) -> Setup[P]:
    """Open the data, find how its pixels become input, and build a backbone for that. All processes call it.

    Args:
        config: The script's settings.
        image_size: The side of the views that the backbone is built and scored for.
        citation: The method's paper, for the model card.
        dense_sizes: For a method that trains the feature map, the sides of all its views. Otherwise it trains the
            pooled features.
        default_backbone: The architecture if neither --backbone nor --weights names one.
        whole_patches: Refuse any size that a ViT's patches do not divide, also the one that it was published for.
        pair_rule: For a method whose samples are pairs of images of one identity, how those are drawn.
        preprocessing_name: A normalisation to use in place of that of --weights.
        value_map: A mapping of stored values to use where --weights have none, in place of one found from the data.
    """
    weights = None
    if config.backbone.weights is not None:
        refuse_unasked_lars(config.optimizer)
        weights = start.read_starting_weights(config.backbone.weights)
    spec = _choose_architecture(config, weights, default_backbone, image_size, is_dense=bool(dense_sizes))

    config = replace(config, data=replace(config.data, canvas_size=config.data.canvas_for(image_size)))
    earlier_run = stored_identity(config)
    has_begun = earlier_run is not None
    seen = checksums_learned_by(*config.trained_sources)
    divided = open_and_divide(config.data, config.monitor, pair_rule, earlier_run, seen)
    if divided.division.holds_out_anew and len(divided.train.classes) > 1:  # Else no score needs labels.
        refuse_untraced_runs(config.data.data, *config.trained_sources)

    preprocessing = start.choose_preprocessing(weights, image_size, preprocessing_name)
    if value_map and not preprocessing.values:
        preprocessing = preprocessing.taking(value_map)
    pixels = config.data.pixels
    is_normalisation_given = preprocessing_name is not None or bool(pixels.mean and pixels.std)
    if weights is not None and not is_normalisation_given and not has_begun:
        start.refuse_unknown_normalisation(weights, spec, "--mean and --std")
    crop_of_weights = weights.preprocessing.crop if weights and weights.preprocessing else None
    preprocessing = preprocessing.with_crop(config.monitor.crop or crop_of_weights)
    config = replace(config, monitor=replace(config.monitor, crop=preprocessing.crop))
    preprocessing = fit_to_data(preprocessing, divided.train, pixels, has_begun=has_begun)
    if not preprocessing.is_colour:
        _refuse_colour_changes(flatten(config))

    spec = replace(spec, channels=preprocessing.channels)
    backbone = create_backbone(spec, config.backbone.drop_path)
    if dense_sizes:
        width = prepare_for_dense_training(backbone, dense_sizes)
    else:
        width = prepare_for_pooled_training(backbone, image_size, whole_patches, has_begun)
    data = training_data(divided, config.data, preprocessing.reading)
    config = _with_remaining_defaults(config, backbone, spec, weights, data.epoch_samples)
    freeze_as_asked(
        backbone, config.backbone.trained_blocks, config.backbone.freeze_batch_norm, config.optimizer.freezes_backbone
    )

    metadata = ModelMetadata(
        method=config.method,
        citation=citation,
        backbone=spec,
        prefix="backbone.",
        preprocessing=preprocessing,
        origins=weights.origins("starting weights") if weights else [],
    )
    return Setup(
        config=config,
        data=data,
        backbone=backbone,
        width=width,
        metadata=metadata,
        starting_weights=weights,
    )


def _choose_architecture(
    config: PretrainingConfig, weights: StartingWeights | None, default_backbone: str, image_size: int, is_dense: bool
) -> BackboneSpec:
    wanted = config.backbone
    if weights is None or weights.backbone is None:
        wanted = filled(wanted, backbone=default_backbone)
    return start.choose_backbone(wanted, weights, image_size, is_dense)


def _with_remaining_defaults(
    config: P, backbone: nn.Module, spec: BackboneSpec, weights: StartingWeights | None, samples: int | None
) -> P:
    """Fill in the unset settings of the run, the backbone and the optimizer, for epochs of that many `samples`."""
    on_cpu = choose_device_type(process_count()) == "cpu"
    run = sized_for(config.run, samples, on_cpu)
    config = replace(config, run=run)
    if weights is not None:
        config = with_defaults_for_trained_weights(config, backbone)
    optimizer = config.optimizer.resolved(run.batch_size, count_steps(run, samples))
    if config.optimizer.optimizer is None:
        log.info(f"Optimizer: {optimizer.optimizer}, with --base-learning-rate {optimizer.base_learning_rate:g}.")
    return replace(
        config,
        backbone=filled(start.resolved(config.backbone, spec, weights), freeze_batch_norm=False),
        optimizer=optimizer,
    )


def _refuse_colour_changes(settings: Mapping[str, Any]) -> None:
    """Refuse the augmentations that a user has asked for, and that only colour images can have."""
    for name in ("greyscale_probability", "solarize_probability"):
        default = getattr(ViewChangesConfig, name)
        if settings.get(name, 0) not in (0, default):
            raise UserError(
                f"{flag(name)} has no effect on channels that are not colours. Leave it out, or add --colour."
            )
    log.info("These channels are not colours, so a view changes each one's gain and offset, and not hue or grey.")
