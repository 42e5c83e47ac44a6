"""From the classifier's settings to its data, backbone, views and schedule."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from torch import nn

from ssl_models.core.preprocessing import Preprocessing
from ssl_models.core.settings.fields import filled
from ssl_models.data.views.random_views import RandomViews
from ssl_models.data.views.specs import ViewSpec
from ssl_models.evaluation.backbone import open_backbone_with_preprocessing
from ssl_models.methods.classifier.config import ClassifierConfig, ClassifierNetworkConfig, ClassifierOptimizerConfig
from ssl_models.methods.classifier.data import ClassifierData, classifier_data, divide_labelled
from ssl_models.methods.classifier.loss import prior_offsets
from ssl_models.methods.classifier.model import HeadSpec
from ssl_models.nn.frozen import has_batch_norm
from ssl_models.pretraining.adapting import freeze_as_asked, last_third_of_blocks
from ssl_models.training.optimization.schedules import Schedule, epoch_cosine
from ssl_models.training.plan import Plan, usual_batch_size
from ssl_models.training.resuming.earlier_run import stored_identity
from ssl_models.weights.classifiers import ClassifierMetadata

log = logging.getLogger(__name__)

_DEFAULT_BATCH_SIZE = 32
_IMAGES_SEEN_IN_FINE_TUNING = 10_000
_FEWEST_EPOCHS = 5
_MOST_EPOCHS = 30
_EPOCHS_FROM_RANDOM_WEIGHTS = 100
_BACKBONE_SHARE_OF_RATE = 0.1
_WARMUP_SHARE = 0.1


@dataclass(frozen=True, kw_only=True)
class ClassifierSetup:
    """What train_classifier.py builds its model and its run from."""

    config: ClassifierConfig
    """The settings, with the defaults that depend on the data and the weights filled in. Give this one to `Run`."""

    data: ClassifierData

    backbone: nn.Module
    """It has its starting weights, and is frozen as far as asked."""

    width: int
    """The number of its features."""

    head: HeadSpec
    metadata: ClassifierMetadata

    @property
    def preprocessing(self) -> Preprocessing:
        """How the data's pixels become the backbone's input."""
        return self.metadata.preprocessing


def set_up_classifier(config: ClassifierConfig) -> ClassifierSetup:
    """Open and divide the data, and load a backbone that fits it. All processes call it."""
    earlier_run = stored_identity(config)
    parts = divide_labelled(config, earlier_run)
    network = open_backbone_with_preprocessing(config.network)
    network = network.fitted_to(parts.division.train, config.data.pixels, has_begun=earlier_run is not None)
    preprocessing = network.preprocessing
    if config.optimizer.optimizer == "sgd":
        preprocessing = replace(preprocessing, interpolation="bilinear")
    data = classifier_data(parts, config.data, preprocessing)

    assert isinstance(network.config, ClassifierNetworkConfig)
    subset = config.data.subset and str(Path(config.data.subset).expanduser().absolute())
    data_config = replace(config.data, canvas_size=data.canvas_size, subset=subset)
    config = _with_length(replace(config, network=network.config, data=data_config), data)
    if config.run.epochs != 0:
        config = _with_fine_tuning_defaults(config, network.backbone)
    freeze_as_asked(
        network.backbone,
        config.network.trained_blocks,
        config.network.freeze_batch_norm,
        config.optimizer.freezes_backbone,
    )

    is_multi_label = parts.classes.is_multi_label
    offsets = prior_offsets(parts.train.class_counts(), len(data.train), config.head.balance, is_multi_label)
    metadata = replace(network.metadata, method=config.method, preprocessing=preprocessing)
    return ClassifierSetup(
        config=config,
        data=data,
        backbone=network.backbone,
        width=network.width,
        head=HeadSpec(offsets, is_multi_label, standardizes=config.fits_first_head),
        metadata=ClassifierMetadata.of(metadata, parts.classes),
    )


def classifier_views(setup: ClassifierSetup) -> RandomViews:
    """Return one cropped and perhaps mirrored view of each image. Its colours stay, since they may tell its class."""
    config = setup.config.views
    size = setup.preprocessing.image_size
    view = ViewSpec(size=size, area=config.crop_area, flip=config.flip_probability, jitter=0, greyscale=0)
    return RandomViews([[view]], setup.preprocessing)


def classifier_schedule(config: ClassifierOptimizerConfig, plan: Plan) -> Schedule:
    """Return a cosine that falls once an epoch, after a warm-up."""
    return epoch_cosine(filled(config, warmup_epochs=_WARMUP_SHARE * plan.epochs), plan)


def _with_length(config: ClassifierConfig, data: ClassifierData) -> ClassifierConfig:
    """Fill in the batch size and the epochs. Fine-tuning that nothing could validate must be asked for."""
    images = len(data.train)
    run = filled(config.run, batch_size=usual_batch_size(images, _DEFAULT_BATCH_SIZE))
    if run.epochs is not None or run.max_steps is not None:
        return replace(config, run=run)

    lacks_validation = data.parts.validation is None and config.data.validation_share > 0
    if config.network.weights is None:
        epochs = _EPOCHS_FROM_RANDOM_WEIGHTS
    elif lacks_validation and not config.fine_tuning_settings():
        log.info("Without images for validation, nothing could show that fine-tuning helps. So only a head is fitted.")
        epochs = 0
    else:
        epochs = min(max(round(_IMAGES_SEEN_IN_FINE_TUNING / images), _FEWEST_EPOCHS), _MOST_EPOCHS)
    return replace(config, run=replace(run, epochs=epochs))


def _with_fine_tuning_defaults(config: ClassifierConfig, backbone: nn.Module) -> ClassifierConfig:
    """Fill in the learning rates and what is frozen: gently for trained weights, and nothing for random ones."""
    optimizer = config.optimizer.resolved()
    if config.network.weights is None or optimizer.freezes_backbone:
        return replace(config, optimizer=optimizer)
    assert optimizer.learning_rate is not None
    backbone_rate = float(f"{optimizer.learning_rate * _BACKBONE_SHARE_OF_RATE:g}")
    network = filled(
        config.network, trained_blocks=last_third_of_blocks(backbone), freeze_batch_norm=has_batch_norm(backbone)
    )
    return replace(config, network=network, optimizer=filled(optimizer, backbone_learning_rate=backbone_rate))
