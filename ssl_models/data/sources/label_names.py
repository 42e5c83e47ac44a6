"""What the names of folders and files say: which of them are labels, and which image each label belongs to.

A path is given as its parts in lower case, without its suffix.
"""

import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from itertools import product

import numpy as np

from ssl_models.core.errors import UserError
from ssl_models.data.images import MISSING, Rows

log = logging.getLogger(__name__)

Parts = tuple[str, ...]

IMAGE_FOLDERS = ("images", "image", "jpegimages", "imgs", "img", "rgb", "photos", "leftimg8bit")
MASK_NAMES = ("mask", "segmentation", "annotation", "label", "segmentation_mask", "gt")
_MASK_WORD = re.compile(
    r"(mask|ann|seg|gt|truth|groundtruth|trimap|target)s?|(label|annot|segment|semseg|gtfine|gtcoarse).*|semantic|coco"
)
_SECOND_CHOICES = re.compile(
    r"instance|object|panoptic|colou?r|rgb|overlay|vis(?![a-z])|visuali|trainids|stuff|class(npy|png)$"
)
_OTHER_LABELS = {"depth", "depths", "normal", "normals", "edge", "edges", "boundaries", "saliency"}
_SPLIT = r"(?:train(?:ing)?|val(?:id(?:ation)?)?|test(?:ing)?)(?:\d{4})?"
_FUSED = re.compile(rf"(?P<first>{_SPLIT})[_. -]*(?P<after>.+)|(?P<before>.+?)[_. -]+(?P<last>{_SPLIT})")
_WORD_START = re.compile(r"(?<![_. -])[_. -]+(?=[^\W\d_])|(?<=\d)(?=[^\W\d_])")
_FIRST_WORD = re.compile(r"[^\W\d_]+[_. -]*")
_MOST_WORDS, _STRETCHES, _STRETCH = 3, 16, 256


def words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", name)


def is_mask_name(name: str) -> bool:
    return name.removesuffix("s") in MASK_NAMES


def suggests_masks(name: str) -> bool:
    """Such as gtfine, segmentationclass or train_labels."""
    return any(map(_MASK_WORD.fullmatch, words(name)))


def names_labels(name: str) -> bool:
    """Whether a folder's name suggests masks or other dense labels."""
    return suggests_masks(unfused(name)[-1]) or not _OTHER_LABELS.isdisjoint(words(name))


def likely_masks(sources: Collection[str]) -> list[str]:
    """Those that may hold classes. Instances and coloured copies count only where there is nothing else."""
    masks = sorted(filter(suggests_masks, sources))
    return [name for name in masks if not _SECOND_CHOICES.search(name)] or masks


def below_shared_folder(paths: Sequence[str]) -> list[Parts]:
    """An archive's paths begin with its own place."""
    stems = [path.casefold().rpartition(".")[0] or path.casefold() for path in paths]
    start = os.path.commonprefix(stems).rfind("/") + 1  # noqa: RUF071
    return [tuple(stem[start:].split("/")) for stem in stems]


def unfused(folder: str) -> Parts:
    """A name that joins a split and what it holds, such as trainannot or masks_val, as two folders."""
    if found := _FUSED.fullmatch(folder):
        split, rest = found["first"] or found["last"], found["after"] or found["before"]
        if (rest in IMAGE_FOLDERS or suggests_masks(rest)) and not re.match(_SPLIT, rest):
            return split, rest
    return (folder,)


def _endings(stem: str) -> list[str]:
    """Its last word, its last two and its last three, each with the separator before it."""
    return [stem[found.start() :] for found in _WORD_START.finditer(stem, 1)][: -_MOST_WORDS - 1 : -1]


def tell_apart(files: Sequence[Parts], suffixes: Sequence[str]) -> list[tuple[str, Parts]] | None:
    """For files such as a.jpg and a_mask.png, each one's ending and its path without it. None if they form no sets."""
    if len(files) > _STRETCHES * _STRETCH:  # Most large folders hold only images, which a few stretches show.
        starts = range(0, len(files), len(files) // _STRETCHES)
        if not any(tell_apart(files[at : at + _STRETCH], suffixes[at : at + _STRETCH]) for at in starts):
            return None
    offered = [["", *_endings(parts[-1]), *parts[-1:] * parts[-1].isalpha()] for parts in files]
    counts = Counter(ending for own in offered for ending in set(own))
    least = max(2, len(files) / 20)
    offered = [[x for x in own if not x or counts[x] >= least or is_mask_name(x.lstrip("_. -"))] for own in offered]
    cuts = [
        {ending: (*parts[:-1], parts[-1].removesuffix(ending)) for ending in own}
        for parts, own in zip(files, offered, strict=True)
    ]
    sharing = Counter(base for own in cuts for base in own.values())
    chosen = [next((ending for ending, base in own.items() if sharing[base] > 1), None) for own in cuts]
    if 10 * chosen.count(None) > 9 * len(files):
        return None
    used = {ending for ending in chosen if ending is not None}
    endings = [
        max(used & own.keys(), key=len, default="") if x is None else x for x, own in zip(chosen, cuts, strict=True)
    ]
    names = [ending.lstrip("_. -") for ending in endings] if any(endings) else suffixes
    found = [(name, own[ending]) for name, ending, own in zip(names, endings, cuts, strict=True)]
    return found if len(set(names)) > 1 else None


def _without_affixes(stems: Sequence[str]) -> list[list[str]]:
    """The stems as they are, and without each first word or ending that most of them have."""
    starts = Counter(found[0] for stem in stems if (found := _FIRST_WORD.match(stem)))
    ends = Counter(ending for stem in stems for ending in _endings(stem))
    common = (
        ["", *sorted((x for x, count in own.items() if 2 * count > len(stems)), key=len)] for own in (starts, ends)
    )
    return [[stem.removesuffix(end).removeprefix(start) or stem for stem in stems] for start, end in product(*common)]


def comparable(images: Sequence[Parts], labels: Sequence[Parts]) -> tuple[list[Parts], list[Parts], int]:
    """Both without the constant affixes that keep their names apart, and how many names they then share."""
    ours, theirs = ([(own, set(own)) for own in _without_affixes([x[-1] for x in side])] for side in (images, labels))
    best = max(product(ours, theirs), key=lambda pair: len(pair[0][1] & pair[1][1]))
    first, second = (
        [(*parts[:-1], stem) for parts, stem in zip(side, stems, strict=True)]
        for side, (stems, _) in zip((images, labels), best, strict=True)
    )
    return first, second, len(best[0][1] & best[1][1])


def _usual_ending(names: Collection[str]) -> re.Pattern[str]:
    own = {*(x.casefold() for x in names), *(x.casefold().removesuffix("s") for x in names)}
    return re.compile(f"[_.-]({'|'.join(map(re.escape, [*sorted(own), 'mask', 'label', 'seg', 'gt']))})$")


def pair_as_named(images: Sequence[Parts], labels: Sequence[Parts], endings: Collection[str]) -> bool:
    """Whether any label has an image's name, with at most one of the usual endings."""
    stems, ending = {parts[-1] for parts in images}, _usual_ending(endings)
    return any(parts[-1] in stems or ending.sub("", parts[-1]) in stems for parts in labels)


def match_labels(
    images: Sequence[Parts], labels: Sequence[Parts], name_of: Callable[[int], str], endings: Collection[str] = ()
) -> Rows:
    """For each image, the index of its label, or MISSING.

    A label is named like its image, but for a constant first word or ending on either side. Folders count only where
    names repeat.
    """
    ending = _usual_ending(endings)
    if not pair_as_named(images, labels, endings):
        images, labels, _ = comparable(images, labels)
    for shorten in (lambda parts: parts[-1:], lambda parts: parts[:-1][:1] + parts[-1:], lambda parts: parts):
        image_keys, label_keys = (["/".join(shorten(parts)) for parts in side] for side in (images, labels))
        if len(set(image_keys)) == len(images) and len({ending.sub("", key) for key in label_keys}) == len(labels):
            break
    owners: dict[str, list[int]] = defaultdict(list)
    for index, key in enumerate(image_keys):
        owners[key].append(index)
    places, strays = np.full(len(images), MISSING), []
    for at, key in enumerate(label_keys):
        found = owners.get(key) or owners.get(ending.sub("", key)) or []
        if len(found) > 1:
            raise UserError(f"Several images are named like {name_of(at)}. Keep one, or rename the others.")
        if not found:
            strays.append(at)
        elif places[found[0]] != MISSING:
            raise UserError(f"{name_of(places[found[0]])} and {name_of(at)} label one image. Keep one.")
        else:
            places[found[0]] = at
    if strays:
        problem = f"{len(strays):,} label(s) are named like no image, such as {name_of(strays[0])}"
        if (places == MISSING).all():
            raise UserError(
                f"All {problem}. The label of a.jpg is a.png, a.npy, or a_mask.png with any constant ending."
            )
        if (places == MISSING).any():
            unlabelled = "/".join(images[int(np.argmax(places == MISSING))])
            raise UserError(
                f"{problem}, while images such as {unlabelled} have none. Rename those labels, or leave them out with "
                "--exclude."
            )
        log.info(f"{problem}. Every image has one without them.")
    return places
