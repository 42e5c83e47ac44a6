"""What the names of folders and files say: which of them are labels, and which image each label belongs to.

A path is given as its `Parts`: ("train", "masks", "a_mask") stands for train/masks/A_mask.png. A stem is the last of
those parts, and an ending is the last words of a stem with the separator before them, such as "_mask".
"""

import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from ssl_models.core.errors import UserError
from ssl_models.data.images import MISSING
from ssl_models.data.sources.folders import without_suffix
from ssl_models.data.stores import Rows

log = logging.getLogger(__name__)

Parts = tuple[str, ...]
"""The folders and the stem of a path, in lower case."""

IMAGE_FOLDERS = ("images", "image", "jpegimages", "imgs", "img", "rgb", "photos", "leftimg8bit")
MASK_NAMES = ("mask", "segmentation", "annotation", "label", "segmentation_mask", "gt")
NAMED_AS_COCO = re.compile(r"(instances_|stuff_|coco)[^/]*\.json$", re.IGNORECASE)
"""Matches the path of a file that is named as COCO's annotations are."""

SAMPLED_STRETCHES = 16
STRETCH_LENGTH = 256
"""A large folder is first judged by a few stretches of neighbouring files, as a label's name is near its image's."""

_MASK_WORD = re.compile(
    r"(mask|ann|seg|gt|truth|groundtruth|trimap|target)s?|(label|annot|segment|semseg|gtfine|gtcoarse).*|semantic|coco"
)
_SECOND_CHOICES = re.compile(
    r"instance|object|panoptic|colou?r|rgb|overlay|vis(?![a-z])|visuali|trainids|stuff|class(npy|png)$"
)
_OTHER_LABEL_WORDS = {"depth", "depths", "normal", "normals", "edge", "edges", "boundaries", "saliency"}
_SPLIT = r"(?:train(?:ing)?|val(?:id(?:ation)?)?|test(?:ing)?)(?:\d{4})?"
_FUSED = re.compile(rf"(?P<first>{_SPLIT})[_. -]*(?P<after>.+)|(?P<before>.+?)[_. -]+(?P<last>{_SPLIT})")
_FUSED_AS_IN_NNUNET = re.compile(r"(images|labels)(tr|val?|ts)")
_SPLITS_OF_NNUNET = {"tr": "train", "va": "val", "val": "val", "ts": "test"}
_FIRST_CHANNEL_OF_NNUNET = "_0000"
_WORD_START = re.compile(r"(?<![_. -])[_. -]+(?=[^\W\d_])|(?<=\d)(?=[^\W\d_])")
_FIRST_WORD = re.compile(r"[^\W\d_]+[_. -]*")
_MRI_SEQUENCE = re.compile(r"t[12][a-z]*")
_WORD_SEPARATORS = "_. -"
_MAX_WORDS_IN_ENDING = 3
_FILES_PER_ENDING = 20
"""An ending tells files apart only if one file in this many has it."""


class Comparable(NamedTuple):
    """The paths of images and of labels, without the constant affixes that kept their stems apart."""

    images: list[Parts]
    labels: list[Parts]
    shared_stems: int
    """How many stems occur on both sides."""


def words(name: str) -> list[str]:
    """Return the runs of letters in a name."""
    return re.findall(r"[^\W\d_]+", name)


def is_mask_name(name: str) -> bool:
    """Return whether a name is exactly one of `MASK_NAMES`, or its plural."""
    return name.removesuffix("s") in MASK_NAMES


def suggests_masks(name: str) -> bool:
    """Return whether any word of a name suggests masks, as in gtfine, segmentationclass or train_labels."""
    return any(map(_MASK_WORD.fullmatch, words(name)))


def names_labels(name: str) -> bool:
    """Return whether a folder's name suggests masks or other dense labels."""
    return suggests_masks(unfused(name)[-1]) or not _OTHER_LABEL_WORDS.isdisjoint(words(name))


def likely_masks(sources: Collection[str]) -> list[str]:
    """Return the names of the folders or columns that may hold masks of classes, sorted.

    Instances and coloured copies count only where there is nothing else.
    """
    masks = sorted(filter(suggests_masks, sources))
    first_choices = [name for name in masks if not _SECOND_CHOICES.search(name)]
    return first_choices or masks


def below_shared_folder(paths: Sequence[str]) -> list[Parts]:
    """Return each path's parts below the folder that all share. An archive's paths often begin with its own name."""
    without_suffixes = [without_suffix(path).casefold() for path in paths]
    start = os.path.commonprefix(without_suffixes).rfind("/") + 1  # noqa: RUF071
    return [tuple(path[start:].split("/")) for path in without_suffixes]


def unfused(folder: str) -> Parts:
    """Return a name that joins a split and what it holds, such as trainannot, masks_val or imagesTr, as two."""
    of_nnunet = _FUSED_AS_IN_NNUNET.fullmatch(folder)
    if of_nnunet is not None:
        return _SPLITS_OF_NNUNET[of_nnunet[2]], of_nnunet[1]
    match = _FUSED.fullmatch(folder)
    if match is None:
        return (folder,)
    split = match["first"] or match["last"]
    contents = match["after"] or match["before"]
    if (contents in IMAGE_FOLDERS or suggests_masks(contents)) and not re.match(_SPLIT, contents):
        return split, contents
    return (folder,)


def tell_apart(files: Sequence[Parts], suffixes: Sequence[str]) -> list[tuple[str, Parts]] | None:
    """Sort files such as a.jpg and a_mask.png into kinds, by the endings of their stems or else by their suffixes.

    Returns:
        For each file, the name of its kind and its path without the ending. None if the files form no such sets.
    """
    if len(files) > SAMPLED_STRETCHES * STRETCH_LENGTH and not _any_stretch_has_sets(files, suffixes):
        return None  # Most large folders hold only images, which a few stretches show.

    bases_of_files = _bases_by_ending(files)
    files_with_base = Counter(base for bases in bases_of_files for base in bases.values())
    # A file's ending is the first without which it is named like another file.
    pairing_endings = [
        next((ending for ending, base in bases.items() if files_with_base[base] > 1), None) for bases in bases_of_files
    ]
    if 10 * pairing_endings.count(None) > 9 * len(files):
        return None

    # A file without a partner is of the kind whose ending it has.
    endings_in_use = {ending for ending in pairing_endings if ending is not None}
    endings = [
        max(endings_in_use & bases.keys(), key=len, default="") if ending is None else ending
        for ending, bases in zip(pairing_endings, bases_of_files, strict=True)
    ]
    kinds = [ending.lstrip(_WORD_SEPARATORS) for ending in endings] if any(endings) else suffixes
    if len(set(kinds)) <= 1:
        return None
    return [(kind, bases[ending]) for kind, ending, bases in zip(kinds, endings, bases_of_files, strict=True)]


def comparable(images: Sequence[Parts], labels: Sequence[Parts]) -> Comparable:
    """Remove from each side the constant first word and ending without which the two share most stems."""
    image_choices = [(stems, set(stems)) for stems in _without_affixes([parts[-1] for parts in images])]
    label_choices = [(stems, set(stems)) for stems in _without_affixes([parts[-1] for parts in labels])]
    choices = [
        (image_stems, label_stems, len(distinct_images & distinct_labels))
        for (image_stems, distinct_images), (label_stems, distinct_labels) in product(image_choices, label_choices)
    ]
    image_stems, label_stems, shared_stems = max(choices, key=lambda choice: choice[2])
    return Comparable(_with_stems(images, image_stems), _with_stems(labels, label_stems), shared_stems)


def pair_as_named(images: Sequence[Parts], labels: Sequence[Parts], endings: Collection[str]) -> bool:
    """Return whether any label has an image's stem, followed by at most one of `endings` or a usual one."""
    image_stems = {parts[-1] for parts in images}
    label_ending = _label_ending(endings)
    return any(parts[-1] in image_stems or label_ending.sub("", parts[-1]) in image_stems for parts in labels)


def match_labels(
    images: Sequence[Parts], labels: Sequence[Parts], name_of: Callable[[int], str], endings: Collection[str] = ()
) -> Rows:
    """Return, for each image, the index of its label, or MISSING.

    A label is named like its image, but for a constant first word or ending on either side. Folders count only where
    names repeat.

    Args:
        images: The paths of the images.
        labels: The paths of the labels.
        name_of: Gives the name of a label for messages, from its index.
        endings: Words that may end a label's stem beside the usual ones, such as the name of its task.
    """
    label_ending = _label_ending(endings)
    if not pair_as_named(images, labels, endings):
        images, labels, _ = comparable(images, labels)
    image_keys, label_keys = _shortest_unique_keys(images, labels, label_ending)

    images_with_key: dict[str, list[int]] = defaultdict(list)
    for image, key in enumerate(image_keys):
        images_with_key[key].append(image)

    label_of_image = np.full(len(images), MISSING)
    stray_labels = []
    for label, key in enumerate(label_keys):
        candidates = images_with_key.get(key) or images_with_key.get(label_ending.sub("", key))
        if not candidates:
            stray_labels.append(label)
            continue
        if len(candidates) > 1:
            raise UserError(f"Several images are named like {name_of(label)}. Keep one, or rename the others.")
        (image,) = candidates
        if label_of_image[image] != MISSING:
            raise UserError(f"{name_of(label_of_image[image])} and {name_of(label)} label one image. Keep one.")
        label_of_image[image] = label

    if stray_labels:
        _report_stray_labels(len(stray_labels), name_of(stray_labels[0]), images, label_of_image)
    return label_of_image


def _endings(stem: str) -> list[str]:
    """Return the stem's last word, its last two and its last three, each with the separator before it."""
    longest_first = [stem[word.start() :] for word in _WORD_START.finditer(stem, 1)]
    return longest_first[::-1][:_MAX_WORDS_IN_ENDING]


def _any_stretch_has_sets(files: Sequence[Parts], suffixes: Sequence[str]) -> bool:
    starts = range(0, len(files), len(files) // SAMPLED_STRETCHES)
    stretches = (slice(start, start + STRETCH_LENGTH) for start in starts)
    return any(tell_apart(files[stretch], suffixes[stretch]) for stretch in stretches)


def _bases_by_ending(files: Sequence[Parts]) -> list[dict[str, Parts]]:
    """Return, for each file, the endings that may name its kind, each with the file's path without that ending."""
    endings_of_files = []
    for parts in files:
        stem = parts[-1]
        endings = ["", *_endings(stem)]
        # The whole stem may name the kind, as in scene_1/image.png and scene_1/mask.png, or case_1/t1.nii.
        if stem.isalpha() or _MRI_SEQUENCE.fullmatch(stem):
            endings.append(stem)
        endings_of_files.append(endings)

    files_with_ending = Counter(ending for endings in endings_of_files for ending in set(endings))
    min_files = max(2, len(files) / _FILES_PER_ENDING)
    plausible = {
        ending
        for ending, count in files_with_ending.items()
        if not ending or count >= min_files or is_mask_name(ending.lstrip(_WORD_SEPARATORS))
    }
    return [
        {ending: (*parts[:-1], parts[-1].removesuffix(ending)) for ending in endings if ending in plausible}
        for parts, endings in zip(files, endings_of_files, strict=True)
    ]


def _without_affixes(stems: Sequence[str]) -> list[list[str]]:
    """Return the stems as they are, and without each first word or ending that most of them have."""

    def common(counts: Counter[str]) -> list[str]:
        of_most_stems = [affix for affix, count in counts.items() if 2 * count > len(stems)]
        return ["", *sorted(of_most_stems, key=len)]

    first_words = Counter(match[0] for match in map(_FIRST_WORD.match, stems) if match)
    endings = Counter(ending for stem in stems for ending in _endings(stem))
    endings[_FIRST_CHANNEL_OF_NNUNET] = sum(stem.endswith(_FIRST_CHANNEL_OF_NNUNET) for stem in stems)
    return [
        [stem.removesuffix(ending).removeprefix(first_word) or stem for stem in stems]
        for first_word, ending in product(common(first_words), common(endings))
    ]


def _with_stems(paths: Sequence[Parts], stems: Sequence[str]) -> list[Parts]:
    return [(*parts[:-1], stem) for parts, stem in zip(paths, stems, strict=True)]


def _label_ending(names: Collection[str]) -> re.Pattern[str]:
    """Return the pattern of a last word that is one of `names`, the singular of one, or a usual word for a mask."""
    as_given = {name.casefold() for name in names}
    singulars = {name.removesuffix("s") for name in as_given}
    last_words = [*sorted(as_given | singulars), "mask", "label", "seg", "gt"]
    return re.compile(f"[_.-]({'|'.join(map(re.escape, last_words))})$")


def _shortest_unique_keys(
    images: Sequence[Parts], labels: Sequence[Parts], label_ending: re.Pattern[str]
) -> tuple[list[str], list[str]]:
    """Return the keys by which images and labels are paired: as little of their paths as leaves each key unique."""

    def stem(parts: Parts) -> str:
        return parts[-1]

    def top_folder_and_stem(parts: Parts) -> str:
        return f"{parts[0]}/{parts[-1]}" if len(parts) > 1 else parts[-1]

    def whole_path(parts: Parts) -> str:
        return "/".join(parts)

    for key_of in (stem, top_folder_and_stem, whole_path):
        image_keys = list(map(key_of, images))
        label_keys = list(map(key_of, labels))
        images_are_unique = len(set(image_keys)) == len(images)
        if images_are_unique and len({label_ending.sub("", key) for key in label_keys}) == len(labels):
            break
    return image_keys, label_keys


def _report_stray_labels(count: int, example: str, images: Sequence[Parts], label_of_image: Rows) -> None:
    """Report labels that are named like no image. They are a mistake if any image then lacks a label."""
    problem = f"{count:,} label(s) are named like no image, such as {example}"
    is_unlabelled = label_of_image == MISSING
    if is_unlabelled.all():
        raise UserError(f"All {problem}. The label of a.jpg is a.png, a.npy, or a_mask.png with any constant ending.")
    if is_unlabelled.any():
        unlabelled = "/".join(images[int(is_unlabelled.argmax())])
        raise UserError(
            f"{problem}, while images such as {unlabelled} have none. Rename those labels, or leave them out with "
            "--exclude."
        )
    log.info(f"{problem}. Every image has one without them.")
