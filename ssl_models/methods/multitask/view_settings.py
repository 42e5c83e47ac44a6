"""The settings of the training views, as the tasks and the images decide them."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ssl_models.core.errors import UserError
from ssl_models.core.settings.fields import filled, flag, refuse_unused
from ssl_models.dense.classes.sides import Sides, find_sides
from ssl_models.dense.data.cropping import Cropping
from ssl_models.dense.tasks import Task
from ssl_models.methods.multitask.config import DenseViewsConfig

log = logging.getLogger(__name__)

_DEFAULT_FLIP_PROBABILITY = 0.5
_ZOOM_OF_PHOTOS = (0.5, 2.0)
_ZOOM_OF_SCANS = (0.8, 1.25)

MirrorPartners = Mapping[str, Sequence[int]]
"""For each task's name, the class that each of its classes becomes in a mirror."""


def resolve_mirrors(views: DenseViewsConfig, tasks: Sequence[Task]) -> tuple[DenseViewsConfig, MirrorPartners]:
    """Return the views with their probability of a flip filled in, and what each class becomes in a mirror."""
    partners, unpaired = find_sides(tasks) if views.swap_sides else Sides({}, [])
    if not unpaired:
        return filled(views, flip_probability=_DEFAULT_FLIP_PROBABILITY), partners
    problem = f"The name {unpaired[0]} may mean a side, and has no certain partner to be swapped with in a mirror"
    for name in ("flip_probability", "vertical_flip_probability"):
        if getattr(views, name):
            raise UserError(f"{problem}. Give {flag(name)} 0, or --no-swap-sides if its labels hold in a mirror.")
    log.info(f"{problem}, so no view is mirrored.")
    return replace(views, flip_probability=0.0), partners


def check_turns(views: DenseViewsConfig, tasks: Sequence[Task]) -> None:
    """Require --normals-y where normals are turned, and refuse it elsewhere."""
    has_normals = any(task.kind == "normals" for task in tasks)
    if not (views.turn_probability and has_normals):
        refuse_unused(views, "normals_y", "--turn-probability and a task of normals")
    elif views.normals_y is None:
        raise UserError("To turn the normals, say where their y points in an image: --normals-y up, or down.")


def make_cropping(
    views: DenseViewsConfig,
    default_size: tuple[int, int],
    partners: MirrorPartners,
    are_photos: bool,
    centres_labels: bool,
) -> Cropping:
    """Return how the workers choose each image's crop. `default_size` stands in for an unset --image-size."""
    sides = views.image_size or default_size
    return Cropping(
        size=(sides[0], sides[-1]),
        zoom_range=views.zoom_range or (_ZOOM_OF_PHOTOS if are_photos else _ZOOM_OF_SCANS),
        centres_labels=centres_labels,
        flip_probability=views.flip_probability or 0,
        partners=partners,
        largest_class_share=views.largest_class_share,
        vertical_flip_probability=views.vertical_flip_probability,
        turn_probability=views.turn_probability,
        is_y_up=views.normals_y == "up",
    )
