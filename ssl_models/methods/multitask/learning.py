"""How a multi-task network learns by default: how fast, in which parts of its encoder, and by which losses."""

import logging
from dataclasses import replace

from ssl_models.backbones.adapters import adapt
from ssl_models.backbones.swins import SWINS
from ssl_models.core.errors import UserError
from ssl_models.core.settings.fields import filled
from ssl_models.dense.tasks import Task, task_text
from ssl_models.methods.multitask.config import MultiTaskConfig
from ssl_models.methods.multitask.model import MultiTaskNetwork
from ssl_models.pretraining.adapting import freeze_as_asked, last_third_of_blocks

log = logging.getLogger(__name__)

_LEARNING_RATE = 5e-4
_LEARNING_RATE_WITH_TRAINED_SWIN = 1e-4
_LEARNING_RATE_WITH_TRAINED_VIT = 2e-3
_SGD_AND_MUON_FACTOR = 20
_SHARE_FOR_TRAINED_VIT = 0.1
"""A trained ViT learns at this share of the new layers' learning rate."""
_HEADS_FIRST = 0.1
_DICE = 1.0
_CLASS_WEIGHTS = 0.5
_FEWEST_CLASSES_OF_A_SCENE = 5


def with_learning_defaults(config: MultiTaskConfig, network: MultiTaskNetwork, has_weights: bool) -> MultiTaskConfig:
    """Fill in the learning rate and, for a trained ViT, the settings that keep new layers from spoiling it."""
    is_trained_vit = has_weights and network.spec.encoder_zoom is not None
    if is_trained_vit:
        learning_rate = _LEARNING_RATE_WITH_TRAINED_VIT
    elif has_weights and config.encoder.backbone in SWINS:
        learning_rate = _LEARNING_RATE_WITH_TRAINED_SWIN
    else:
        learning_rate = _LEARNING_RATE
    if config.optimizer.optimizer in ("sgd", "muon"):
        learning_rate *= _SGD_AND_MUON_FACTOR
    learning_rate = config.optimizer.learning_rate or learning_rate
    optimizer = replace(config.optimizer, learning_rate=learning_rate)
    if not is_trained_vit or optimizer.freezes_backbone:
        return replace(config, optimizer=optimizer)

    gentle_rate = float(f"{learning_rate * _SHARE_FOR_TRAINED_VIT:g}")  # Rounded, as config.yaml shows it.
    optimizer = filled(optimizer, backbone_learning_rate=gentle_rate, heads_first=_HEADS_FIRST)
    encoder = filled(config.encoder, trained_blocks=last_third_of_blocks(network.backbone))
    block_count = len(adapt(network.backbone).blocks)
    log.info(
        f"To adapt trained weights: --backbone-learning-rate {optimizer.backbone_learning_rate:g} --heads-first "
        f"{optimizer.heads_first:g} --trained-blocks {encoder.trained_blocks} (of {block_count})."
    )
    return replace(config, optimizer=optimizer, encoder=encoder)


def with_balanced_loss(task: Task, are_photos: bool) -> Task:
    """Give a task of classes a Dice term, and one of whole scenes class weights too, unless the user has set those.

    For a few objects on a background, class weights would only make the predicted objects too large.
    """
    if not task.has_classes:
        return task
    if "dice" not in task.given:
        task = replace(task, dice=_DICE)
    if "class_weights" not in task.given and are_photos and task.classes >= _FEWEST_CLASSES_OF_A_SCENE:
        task = replace(task, class_weights=_CLASS_WEIGHTS)
    return task


def text_with_balance(task: Task) -> str:
    """Write a task as --tasks takes it, so that `with_balanced_loss` leaves it as it is."""
    balance = {"class_weights": task.class_weights, "dice": task.dice} if task.has_classes else {}
    return task_text(task.name, task.options() | balance)


def freeze_encoder(network: MultiTaskNetwork, config: MultiTaskConfig) -> None:
    """Freeze the whole encoder or its first blocks, as the settings say."""
    freezes_all = config.optimizer.freezes_backbone
    if not network.spec.has_plain_encoder:
        if freezes_all:
            raise UserError("--backbone-learning-rate 0 would freeze the prompts or adapters too. Give a small one.")
        if isinstance(config.encoder.trained_blocks, int):
            raise UserError("--trained-blocks would freeze the prompts or adapters of the others too. Leave it out.")
    freeze_as_asked(network.backbone, config.encoder.trained_blocks, freezes_batch_norm=False, freezes_all=freezes_all)
