"""Parsing and checking one file of COCO's JSON: its categories, its images, and each image's objects."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ssl_models.core.errors import UserError
from ssl_models.dense.classes.cells import class_name
from ssl_models.dense.labels.coco_masks import polygons_of
from ssl_models.dense.labels.files import UnusableLabels


class CocoObject(NamedTuple):
    """One annotation."""

    image_id: str
    category: int
    outline: str
    """Its segmentation as JSON, in which the outlines of COCO's training set take a tenth of the memory."""
    lacks_outline: bool
    """Whether it covers some area and has only a box."""


class CocoImage(NamedTuple):
    """One image that a file lists."""

    name: str
    size: tuple[int, int]
    """Its height and width."""
    objects: list[CocoObject]


class CocoFile(NamedTuple):
    """What one JSON file says."""

    name: str
    categories: dict[int, str]
    """The names by their ids, without a category 0 that only groups the others, as Roboflow's does."""
    images: list[CocoImage]


def parse_coco(content: bytes, name: str) -> CocoFile:
    """Parse a JSON file, and raise a `UserError` that gives its `name` if it is damaged or contradicts itself."""
    try:
        document = json.loads(content, object_hook=_pack_annotation)
        objects = list(document["annotations"])
        if not all(isinstance(annotation, CocoObject) for annotation in objects):
            raise KeyError("an annotation has no image_id or category_id")
        records = document["categories"]
        ids_and_names = {(_whole_number(record["id"]), class_name(str(record["name"]))) for record in records}
        supercategories = {record.get("supercategory") for record in records if _whole_number(record["id"]) != 0}
        listed_images = [(_image_id(record["id"]), _image_of(record)) for record in document["images"]]
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise UserError(f"{name} is not COCO's JSON with images, annotations and categories ({error!r}).") from None
    if objects and all(annotation.lacks_outline for annotation in objects):
        raise UserError(
            f"{name} has only boxes. Dense tasks need polygons or run lengths; export it as segmentation, or leave the "
            "file out with --exclude."
        )

    categories = dict(ids_and_names)
    if len(categories) < len(ids_and_names):
        raise UnusableLabels(f"{name} gives one id to several categories. Give each its own.")
    images = _images_by_id(listed_images, name)
    _hand_out_objects(objects, images, categories, name)
    zero_only_groups = categories.get(0) in supercategories and all(annotation.category for annotation in objects)
    if zero_only_groups:
        categories.pop(0, None)
    return CocoFile(name, categories, list(images.values()))


def _whole_number(number: Any) -> int:
    """Return a whole number, which programs write as 7, 7.0 or "7"."""
    if not float(number).is_integer():
        raise ValueError(f"{number!r} is no whole number")
    return number if isinstance(number, int) else int(float(number))


def _image_id(value: Any) -> str:
    """Return an id as text, in which 7, 7.0 and "7" are the same."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _image_of(record: Mapping[str, Any]) -> CocoImage:
    return CocoImage(str(record["file_name"]), (_whole_number(record["height"]), _whole_number(record["width"])), [])


def _pack_annotation(record: dict[str, Any]) -> Any:
    """Pack an annotation as soon as it is parsed, and leave other records as they are."""
    if "category_id" not in record or "image_id" not in record:
        return record
    outline = record.get("segmentation") or []
    box = record.get("bbox") or []  # x, y, width, height
    covers_nothing = len(box) == 4 and 0 in box[2:]
    has_outline = isinstance(outline, dict) or bool(polygons_of(outline))
    return CocoObject(
        image_id=_image_id(record["image_id"]),
        category=_whole_number(record["category_id"]),
        outline=json.dumps(outline, separators=(",", ":")),
        lacks_outline=not has_outline and not covers_nothing,
    )


def _images_by_id(listed: Iterable[tuple[str, CocoImage]], file_name: str) -> dict[str, CocoImage]:
    images: dict[str, CocoImage] = {}
    for image_id, image in listed:
        first = images.setdefault(image_id, image)
        if first.name != image.name:
            raise UnusableLabels(f"{file_name} gives the id {image_id} to both {first.name} and {image.name}.")
    return images


def _hand_out_objects(
    objects: Iterable[CocoObject], images: Mapping[str, CocoImage], categories: Mapping[int, str], file_name: str
) -> None:
    """Append each object to its image's list."""
    for annotation in objects:
        if annotation.category not in categories:
            raise UnusableLabels(
                f"{file_name} has objects of the category {annotation.category}, which is not among its categories."
            )
        if annotation.image_id not in images:
            raise UnusableLabels(
                f"{file_name} has objects with the image_id {annotation.image_id}, which is not among its images. "
                "List that image, or remove its objects."
            )
        images[annotation.image_id].objects.append(annotation)
