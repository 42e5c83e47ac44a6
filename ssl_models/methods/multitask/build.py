"""From the settings of train_multitask to its data, network and schedule."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ssl_models.backbones.building import BackboneSpec
from ssl_models.backbones.swins import SHORT_NAMES, SWINS
from ssl_models.core.console import quietly
from ssl_models.core.errors import UserError
from ssl_models.core.preprocessing import Preprocessing
from ssl_models.core.randomness import Purpose, permutation
from ssl_models.core.settings.data import DEMO_SHAPES
from ssl_models.core.settings.fields import filled, flag, refuse_unused
from ssl_models.data.loading.training_data import cached_if_wanted
from ssl_models.data.pixels.given_values import with_given_reading
from ssl_models.data.pixels.value_survey import fit_to_data
from ssl_models.dense.classes.of_tasks import find_class_weights
from ssl_models.dense.classes.sides import Sides, find_sides
from ssl_models.dense.data.benchmarks import BenchmarkFolder
from ssl_models.dense.data.reader import Cropping
from ssl_models.dense.data.sources import DenseData, choose_tasks, divide_dense, open_dense_source
from ssl_models.dense.data.survey import check_labels, survey
from ssl_models.dense.tasks import BENCHMARKS, Task
from ssl_models.methods.multitask.config import (
    ONLY_WITH,
    ArchitectureConfig,
    DenseOptimizerConfig,
    DenseViewsConfig,
    EncoderConfig,
    MultiTaskConfig,
)
from ssl_models.methods.multitask.loading import describe
from ssl_models.methods.multitask.model import MultiTask
from ssl_models.methods.multitask.resuming import as_the_run_began
from ssl_models.methods.multitask.spec import STRIDE, NetworkSpec, usual_decoder_heads
from ssl_models.methods.multitask.start import find_start, load_start
from ssl_models.nn.frozen import freeze
from ssl_models.training.checkpoints import Checkpoints
from ssl_models.training.earlier_run import stored_identity
from ssl_models.training.plan import Plan, usual_batch_size
from ssl_models.training.run_folder import choose_folder
from ssl_models.training.schedules import Schedule, late_cosine, polynomial
from ssl_models.weights import start
from ssl_models.weights.files import ModelMetadata

log = logging.getLogger(__name__)

_BATCH_SIZE = 8
_FLIP_PROBABILITY = 0.5


def open_dense_data(config: MultiTaskConfig) -> tuple[DenseData, MultiTaskConfig]:
    """The data, and `config` with the settings that follow from it filled in."""
    place, views, location = config.data, config.views, config.data.data or DEMO_SHAPES
    if location == DEMO_SHAPES:
        log.info("This is the built-in demo, on drawn shapes. To train on your own images, add --data FOLDER.")
    source = open_dense_source(location, "--data", place.dataset, place)
    tasks = choose_tasks(place.tasks, source, location)
    _check_weighting(config.optimizer.task_weighting, tasks)
    earlier = stored_identity(config)
    if earlier is not None:
        tasks = as_the_run_began(tasks, choose_folder(config), config.output, earlier)
    views, partners = _settle_mirrors(views, tasks)
    division = divide_dense(place, source, tasks, earlier)
    train, evaluation = cached_if_wanted(place, division.train, division.evaluation)
    with quietly():  # The mapping that the run takes depends on the weights, and comes later.
        values = fit_to_data(Preprocessing(image_size=STRIDE), train, place.pixels).reading
    dataset = source.name if isinstance(source, BenchmarkFolder) else None
    usual, depth_units = survey(train.read_as(values))
    if dataset is None:
        tasks = tuple(_with_unit(task, depth_units) for task in tasks)
    train = train.read_as(values).with_tasks(tasks)
    evaluation = evaluation and evaluation.read_as(values).with_tasks(tasks)
    if not views.turn_probability or all(task.kind != "normals" for task in tasks):
        refuse_unused(views, "normals_y", "--turn-probability and a task of normals")
    elif views.normals_y is None:
        raise UserError("To turn the normals, say where their y points in an image: --normals-y up, or down.")
    if not Checkpoints(choose_folder(config)).newest_first():
        check_labels(train, evaluation)
    sides = views.image_size or (usual if dataset is None else BENCHMARKS[dataset].image_size)
    cropping = Cropping(
        size=(sides[0], sides[-1]),
        zoom_range=views.zoom_range,
        flip_probability=views.flip_probability or 0,
        partners=partners,
        largest_class_share=views.largest_class_share,
        vertical_flip_probability=views.vertical_flip_probability,
        turn_probability=views.turn_probability,
        is_y_up=views.normals_y == "up",
    )
    batch_size = config.run.batch_size or max(2, usual_batch_size(len(train), _BATCH_SIZE))
    epochs, interval = config.monitor.eval_every_epochs, config.output.eval_every_steps
    of_the_data: dict[str, Any] = {"tasks": tuple(map(str, tasks)), "dataset": dataset}
    canvas_size = place.canvas_for(max(sides))
    data = DenseData(
        train=train,
        evaluation=evaluation,
        samples=division.samples,
        division=division,
        canvas_size=canvas_size,
        cropping=cropping,
        class_weights=find_class_weights(train),
    )
    return data, replace(
        config,
        data=replace(place, canvas_size=canvas_size, **of_the_data),
        views=replace(views, image_size=cropping.size),
        run=replace(config.run, batch_size=batch_size),
        output=replace(config.output, eval_every_steps=epochs * (len(train) // batch_size) if epochs else interval),
        monitor=replace(config.monitor, eval_every_epochs=None),
    )


def _with_unit(task: Task, depth_units: Mapping[str, float]) -> Task:
    return task if "unit" in task.given else replace(task, unit=depth_units.get(task.name, task.unit))


def _settle_mirrors(
    views: DenseViewsConfig, tasks: Sequence[Task]
) -> tuple[DenseViewsConfig, Mapping[str, Sequence[int]]]:
    """Return the views with their chance of a flip, and what each class becomes in a mirror."""
    partners, unpaired = find_sides(tasks) if views.swap_sides else Sides({}, [])
    if not unpaired:
        return filled(views, flip_probability=_FLIP_PROBABILITY), partners
    problem = f"The name {unpaired[0]} may mean a side, and has no certain partner to be swapped with in a mirror"
    for name in ("flip_probability", "vertical_flip_probability"):
        if getattr(views, name):
            raise UserError(f"{problem}. Give {flag(name)} 0, or --no-swap-sides if its labels hold in a mirror.")
    log.info(f"{problem}, so no view is mirrored.")
    return replace(views, flip_probability=0.0), partners


def _check_weighting(weighting: str, tasks: Sequence[Task]) -> None:
    if weighting == "fixed":
        if found := next((task for task in tasks if task.priority != 1), None):
            raise UserError(f"Task {found.name}: priority needs --task-weighting uncertainty or famo. Give a weight.")
    elif len(tasks) == 1:
        raise UserError(f"--task-weighting {weighting} balances several tasks, and there is only one. Leave it out.")
    else:
        log.info(
            f"The {weighting} weights cancel each task's own weight. To favour a task, give it priority=2 or more."
        )


def build_multitask(config: MultiTaskConfig, data: DenseData) -> tuple[MultiTask, ModelMetadata, MultiTaskConfig]:
    """The network with its first weights, its description, and `config` with the unset settings filled in."""
    architecture, size, encoder = config.network.architecture, data.cropping.size, config.encoder
    encoder = replace(encoder, backbone=SHORT_NAMES.get((encoder.backbone or "").lower(), encoder.backbone))
    usual = start.DEFAULT_BACKBONE if architecture == "multi_decoder" else SHORT_NAMES["swin_t"]
    weights = find_start(encoder, encoder.backbone or usual, choose_folder(config), config.output)
    name = encoder.backbone or (weights.backbone.name if weights and weights.backbone else usual)
    backbone = _choose_backbone(replace(encoder, backbone=name), weights, config.network, size)
    preprocessing = with_given_reading(start.choose_preprocessing(weights, min(size)), config.data.pixels)
    if weights is None or weights.tensors:  # Otherwise it continues from a checkpoint, which has its preprocessing.
        preprocessing = fit_to_data(preprocessing, data.train, config.data.pixels)
    backbone = replace(backbone, channels=preprocessing.channels)
    spec, parts = network_spec(config, name, data.train.tasks, size)
    model = MultiTask(backbone, spec, config.optimizer.task_weighting, data.class_weights)
    if weights is not None and weights.tensors:
        load_start(model, name, weights, preprocessing)
    elif weights is None and config.data.data != DEMO_SHAPES:
        log.info("The encoder starts from random weights. It learns much sooner with --pretrained or --weights.")

    if config.optimizer.freezes_backbone:
        if not spec.has_plain_encoder:
            raise UserError("--backbone-learning-rate 0 would freeze the prompts or adapters too. Give a small one.")
        freeze(model.backbone)

    learning_rate = (1e-4 if weights and name in SWINS else 5e-4) * (20 if config.optimizer.optimizer == "sgd" else 1)
    resolved = replace(
        config,
        encoder=replace(start.resolved(encoder, backbone, weights), pretrained=False, drop_path=spec.drop_path),
        network=replace(config.network, **parts),
        optimizer=replace(config.optimizer, learning_rate=config.optimizer.learning_rate or learning_rate),
    )
    return model, describe(architecture, backbone, spec, preprocessing), resolved


def _choose_backbone(
    config: EncoderConfig, weights: start.StartingWeights | None, network: ArchitectureConfig, size: tuple[int, int]
) -> BackboneSpec:
    if config.backbone in SWINS:
        refuse_unused(config, "output_stride", "a convolutional --backbone")
        if config.small_stem:
            raise UserError("--small-stem needs a convolutional --backbone. Leave it out.")
        if weights and weights.backbone and weights.backbone.arguments:
            raise UserError(
                f"--weights {weights.location} need timm's model_args {weights.backbone.arguments}, and a multi-task "
                "Swin has only the standard form."
            )
        return BackboneSpec(name=config.backbone)
    spec = start.choose_backbone(config, weights, size[0], dense=False)
    if (parts := network.parts())["prompts"] or parts["adapter"] != "none":
        raise UserError(
            f"--architecture {network.architecture} puts prompts or adapters into a Swin, and the backbone is "
            f"{spec.name}. Use --backbone {', '.join(SHORT_NAMES)} or swin_narrow, or the multi-decoder."
        )
    if spec.image_size is not None and size[0] != size[1]:
        raise UserError(f"{spec.name} is built for square images. Give one number as --image-size.")
    return spec


def network_spec(
    config: MultiTaskConfig, backbone: str, tasks: tuple[Task, ...], size: tuple[int, int]
) -> tuple[NetworkSpec, dict[str, Any]]:
    """And the settings of `config.network` that it has filled in."""
    parts, drop_path = _network_settings(config.network, backbone), config.encoder.drop_path
    spec = NetworkSpec(
        tasks=tasks,
        image_size=size,
        canvas_size=config.data.canvas_for(max(size)),
        conditional=config.network.architecture != "multi_decoder",
        drop_path=0.3 * (backbone in SWINS and not config.optimizer.freezes_backbone)
        if drop_path is None
        else drop_path,
        whole_patches=config.encoder.whole_patches,
        **parts,
    )
    return spec, parts


def _network_settings(config: ArchitectureConfig, backbone: str) -> dict[str, Any]:
    """Those that apply, with their defaults, under the names that `NetworkSpec` has too."""
    width = config.decoder_width or (SWINS[backbone].width if backbone in SWINS else NetworkSpec.decoder_width)
    head = config.head or ("transpose" if backbone in SWINS else "base")
    settings = {**config.parts(), "decoder_width": width, "head": head}
    if config.architecture != "multi_decoder":
        settings["task_statistics"] = config.task_statistics is not False
    usual = {
        "decoder_heads": usual_decoder_heads(width),
        "decoder_prompts": 10 * (config.architecture != "multi_decoder"),
    }
    for name, (part, *values) in ONLY_WITH.items():
        if settings[part] in values:
            given = getattr(config, name)
            settings[name] = usual.get(name, getattr(NetworkSpec, name)) if given is None else given
    heads, depths = settings.get("decoder_heads", ()), settings.get("decoder_depths", ())
    if len(heads) != len(depths) or any(width % count for count in heads):
        raise UserError(
            f"{flag('decoder_heads')} is {' '.join(map(str, heads))}. Give one number for each of the {len(depths)} "
            f"stage(s) of --decoder-depths, each of which divides the decoder's width, {width}."
        )
    return settings


def learning_rates(config: DenseOptimizerConfig, plan: Plan) -> Schedule:
    return late_cosine(config, plan) if config.schedule == "cosine" else polynomial(config, plan, config.decay_steps)


def task_turns(tasks: int, seed: int, epoch: int, device: torch.device) -> Tensor:
    """Each task's place in an epoch's order, the same on all processes."""
    return torch.from_numpy(permutation(tasks, Purpose.TASKS, seed, epoch)).to(device, non_blocking=True)
