"""From the settings of train_multitask to its data, and then to its model."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ssl_models.core.errors import UserError
from ssl_models.core.preprocessing import Preprocessing
from ssl_models.core.settings.data import DEMO_SHAPES
from ssl_models.core.settings.fields import filled, refuse_unused
from ssl_models.data.pixels.given_values import with_given_reading
from ssl_models.data.pixels.value_survey import fit_to_data
from ssl_models.data.splits.subsets import cached_if_wanted
from ssl_models.data.volumes.names import are_slices
from ssl_models.dense.classes.of_tasks import find_class_weights
from ssl_models.dense.data.benchmarks import BenchmarkFolder
from ssl_models.dense.data.dense_images import DenseImages
from ssl_models.dense.data.sources import DenseData, choose_tasks, divide_dense, open_dense_source
from ssl_models.dense.data.survey import check_labels, survey
from ssl_models.dense.scores.guesses import fit_guesses
from ssl_models.dense.tasks import BENCHMARKS, Task
from ssl_models.methods.multitask.config import MultiTaskConfig
from ssl_models.methods.multitask.learning import (
    freeze_encoder,
    text_with_balance,
    with_balanced_loss,
    with_learning_defaults,
)
from ssl_models.methods.multitask.loading import describe
from ssl_models.methods.multitask.model import MultiTask
from ssl_models.methods.multitask.network_settings import choose_backbone, has_detail_head, network_spec
from ssl_models.methods.multitask.resuming import tasks_of_continued_run
from ssl_models.methods.multitask.spec import STRIDE
from ssl_models.methods.multitask.start import EncoderStart, load_start, origins_of, start_from_regression, trained_zoom
from ssl_models.methods.multitask.view_settings import check_turns, make_cropping, resolve_mirrors
from ssl_models.training.plan import usual_batch_size
from ssl_models.training.resuming.earlier_run import stored_identity
from ssl_models.training.run_folder import choose_folder
from ssl_models.training.saving.checkpoints import Checkpoints
from ssl_models.training.saving.training_images import checksums_learned_by
from ssl_models.training.saving.untraced_runs import refuse_untraced_runs
from ssl_models.weights.files import ModelMetadata
from ssl_models.weights.start import StartingWeights, choose_preprocessing, resolved

log = logging.getLogger(__name__)

_DEFAULT_BATCH_SIZE = 8
_MIN_DEFAULT_BATCH_SIZE = 2


@dataclass(frozen=True, kw_only=True)
class MultiTaskData(DenseData):
    """The images and labels of a run. `train.tasks` are its tasks, and `cropping.size` is the size of a view."""

    preprocessing: Preprocessing
    """How stored values become the network's inputs. Its `image_size` has no part in that."""
    encoder_start: EncoderStart
    """The weights that the run starts from, which have a say in the preprocessing."""


@dataclass(frozen=True, kw_only=True)
class BuiltMultiTask:
    """A model with its first weights, and what `Run` needs beside it."""

    model: MultiTask
    metadata: ModelMetadata
    """Stored with the weights, so that the network can be rebuilt."""
    config: MultiTaskConfig
    """The settings, with all that were unset filled in."""


def open_dense_data(config: MultiTaskConfig) -> tuple[MultiTaskData, MultiTaskConfig]:
    """Open and check the labelled images of --data, and hold some out if none are set apart. All processes call it.

    Returns:
        The data, and `config` with the settings that follow from it filled in, such as the image and batch sizes.
    """
    location = config.data.data or DEMO_SHAPES
    if location == DEMO_SHAPES:
        log.info("This is the built-in demo, on drawn shapes. To train on your own images, add --data FOLDER.")
    source = open_dense_source(location, "--data", config.data.dataset, config.data)
    benchmark = source.name if isinstance(source, BenchmarkFolder) else None
    folder = choose_folder(config)

    tasks = choose_tasks(config.data.tasks, source, location)
    _check_weighting(config.optimizer.task_weighting, tasks)
    earlier_run = stored_identity(config)
    if earlier_run is not None:
        tasks = tasks_of_continued_run(tasks, folder, config.output, earlier_run)
    views, mirror_partners = resolve_mirrors(config.views, tasks)
    check_turns(views, tasks)

    division = divide_dense(config.data, source, tasks, earlier_run, checksums_learned_by(config.encoder.weights))
    if division.holds_out_anew:
        refuse_untraced_runs(location, config.encoder.weights)
    train, evaluation = cached_if_wanted(config.data, division.train, division.evaluation)
    encoder_start = EncoderStart(config)
    preprocessing = _fit_preprocessing(config, train, encoder_start.weights)
    value_map = preprocessing.reading

    default_size, depth_units = survey(train, value_map)
    if benchmark is None:
        tasks = tuple(_with_depth_unit(task, depth_units) for task in tasks)
    else:
        default_size = BENCHMARKS[benchmark].image_size
    is_detailed = has_detail_head(config, encoder_start.backbone_name(encoder_start.weights), encoder_start.weights)
    if is_detailed:
        tasks = tuple(with_balanced_loss(task, preprocessing.is_colour) for task in tasks)
    train = train.with_tasks(tasks)
    if evaluation:
        evaluation = evaluation.with_tasks(tasks)
    if not Checkpoints(folder).newest_first():
        check_labels(train, evaluation, value_map)

    cropping = make_cropping(views, default_size, mirror_partners, preprocessing.is_colour, centres_labels=is_detailed)
    data = MultiTaskData(
        train=train,
        evaluation=evaluation,
        samples=division.samples,
        division=division,
        value_map=value_map,
        canvas_size=config.data.canvas_for(max(cropping.size)),
        cropping=cropping,
        class_weights=find_class_weights(train),
        preprocessing=preprocessing,
        encoder_start=encoder_start,
    )
    return data, _with_settings_of_data(replace(config, views=views), data, benchmark, is_detailed)


def build_multitask(
    config: MultiTaskConfig, data: MultiTaskData, model_class: type[MultiTask] = MultiTask
) -> BuiltMultiTask:
    """Build the model for the data's tasks, and load the weights that it starts from.

    Args:
        config: The settings that `open_dense_data` returned.
        data: The data that it returned.
        model_class: `MultiTask`, or a subclass with a loss of your own.

    Returns:
        The `model`, its `metadata`, and the `config` with the remaining unset settings filled in. `Run` takes all.
    """
    weights = data.encoder_start.take_weights()
    encoder = replace(config.encoder, backbone=data.encoder_start.backbone_name(weights))
    encoder = filled(encoder, encoder_zoom=trained_zoom(weights))
    config = replace(config, encoder=encoder)
    backbone = choose_backbone(encoder, weights, config.network, data.cropping.size)
    backbone = replace(backbone, channels=data.preprocessing.channels)
    spec, network_settings = network_spec(config, backbone, data.train.tasks, data.cropping.size)

    model = model_class(backbone, spec, config.optimizer.task_weighting, data.class_weights)
    if spec.head == "detail" and backbone.channels > 3:
        start_from_regression(model, fit_guesses(data.train, data.preprocessing, data.canvas_size))
    if weights is not None and weights.tensors:
        load_start(model, backbone.name, weights, data.preprocessing)
    elif weights is None and config.data.data != DEMO_SHAPES:
        log.info("The encoder starts from random weights. It learns much sooner from trained ones.")
    config = with_learning_defaults(config, model, has_weights=weights is not None)
    freeze_encoder(model, config)

    encoder = resolved(config.encoder, backbone, weights)
    metadata = describe(config.network.architecture, backbone, spec, data.preprocessing)
    return BuiltMultiTask(
        model=model,
        metadata=replace(metadata, origins=origins_of(weights)),
        config=replace(
            config,
            encoder=replace(encoder, pretrained=False, drop_path=spec.drop_path, encoder_zoom=spec.encoder_zoom),
            network=replace(config.network, **network_settings),
        ),
    )


def _check_weighting(weighting: str, tasks: Sequence[Task]) -> None:
    """Refuse a priority without automatic weights, and automatic weights for a single task."""
    if weighting == "fixed":
        for task in tasks:
            if task.priority != 1:
                raise UserError(
                    f"Task {task.name}: priority needs --task-weighting uncertainty or famo. Give a weight."
                )
        return
    if len(tasks) == 1:
        raise UserError(f"--task-weighting {weighting} balances several tasks, and there is only one. Leave it out.")
    log.info(f"The {weighting} weights cancel each task's own weight. To favour a task, give it priority=2 or more.")


def _fit_preprocessing(config: MultiTaskConfig, train: DenseImages, weights: StartingWeights | None) -> Preprocessing:
    """Survey the pixels, and return the preprocessing that suits both them and the starting weights."""
    # Any size will do. That of the views is chosen later, from images that are read with this preprocessing.
    preprocessing = with_given_reading(choose_preprocessing(weights, STRIDE), config.data.pixels)
    comes_from_checkpoint = weights is not None and not weights.tensors
    if comes_from_checkpoint:
        return preprocessing
    fitted = fit_to_data(preprocessing, train, config.data.pixels)
    if not are_slices(train):
        refuse_unused(config.data, "neighbour_slices", "volumes as --data")
        return fitted
    trained_mapping = preprocessing.values
    if trained_mapping is None and fitted.channels == 1:
        if config.data.neighbour_slices is False:
            return fitted
        log.info("The network sees each slice between its two neighbours. --no-neighbour-slices leaves them out.")
        return fitted.with_neighbours()
    if config.data.neighbour_slices not in (None, bool(fitted.values and fitted.values.has_neighbours)):
        raise UserError("--weights and the flags for bands already decide whether slices come with their neighbours.")
    return fitted


def _with_depth_unit(task: Task, depth_units: Mapping[str, float]) -> Task:
    """Give a task the unit that was found for its depths, unless the user gave one."""
    if "unit" in task.given:
        return task
    return replace(task, unit=depth_units.get(task.name, task.unit))


def _with_settings_of_data(
    config: MultiTaskConfig, data: DenseData, benchmark: str | None, balances_losses: bool
) -> MultiTaskConfig:
    """Fill in the settings that follow from the data, so that the stored ones give the same run again."""
    default_batch_size = max(_MIN_DEFAULT_BATCH_SIZE, usual_batch_size(len(data.train), _DEFAULT_BATCH_SIZE))
    batch_size = config.run.batch_size or default_batch_size
    eval_every_steps = config.output.eval_every_steps
    if config.monitor.eval_every_epochs:
        steps_per_epoch = len(data.train) // batch_size
        eval_every_steps = config.monitor.eval_every_epochs * steps_per_epoch
    data_settings: dict[str, Any] = {
        "canvas_size": data.canvas_size,
        "tasks": tuple(map(text_with_balance if balances_losses else str, data.train.tasks)),
        "dataset": benchmark,
    }
    return replace(
        config,
        data=replace(config.data, **data_settings),
        views=replace(config.views, image_size=data.cropping.size, zoom_range=data.cropping.zoom_range),
        run=replace(config.run, batch_size=batch_size),
        output=replace(config.output, eval_every_steps=eval_every_steps),
        monitor=replace(config.monitor, eval_every_epochs=None),
    )
