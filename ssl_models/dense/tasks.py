"""What a network predicts, and how its labels are stored. As text, a task is NAME or NAME:OPTION=VALUE,..."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from decimal import Decimal
from functools import cached_property
from typing import Any

from ssl_models.core.errors import UserError, did_you_mean
from ssl_models.dense.classes.legend import MOST_CLASSES, WHITE, Legend

MOST_TASKS = 32
KINDS = {
    "classes": ("semseg", "segmentation", "seg", "semantic", "mask", "masks", "label", "labels", "annotations"),
    "parts": ("human_parts",),
    "saliency": ("sal", "binary", "foreground"),
    "edges": ("edge", "boundary", "boundaries"),
    "normals": ("normal",),
    "depth": ("depths",),
}
"""Each kind, and the other names that imply it."""
MASK_KINDS = ("classes", "parts", "saliency")
"""The kinds whose label is a class for each pixel."""
WEIGHTS = {"classes": 1.0, "parts": 2.0, "saliency": 5.0, "edges": 50.0, "normals": 10.0, "depth": 1.0}
"""The default weight of each kind's loss."""
_OPTIONS: dict[str, dict[str, Any]] = {
    "classes": {"classes": 0, "first": 0, "ignore": 255},
    "parts": {"classes": 0, "first": 0, "ignore": 255},
    "saliency": {"ignore": None, "scale": None},
    "edges": {"ignore": None, "scale": None, "positive_weight": 0.9, "tolerance": 0.0075},
    "normals": {"rescale": True},
    "depth": {"ignore": None, "scale": 1.0, "max_depth": None},
}
"""What each kind takes besides `source` and `weight`, with the defaults."""
_CLASS_EXTRAS = {"table": None, "class_weights": 0.0, "dice": 0.0}
_EXTRAS: dict[str, dict[str, Any]] = {
    "classes": _CLASS_EXTRAS,
    "parts": _CLASS_EXTRAS,
    "saliency": {"dice": 0.0},
    "depth": {"unit": 1.0},
}
"""Further options of each kind, with the defaults. Like `priority`, they are written down only where they are set."""
ADJUSTABLE = {"weight", "priority", "class_weights", "dice", "positive_weight", "tolerance", "max_depth", "unit"}
"""The options of a benchmark's task that its files do not decide."""
_SPELLINGS = {
    "loss_weight": "weight",
    "ignore_value": "ignore",
    "ignore_index": "ignore",
    "num_classes": "classes",
    "folder": "source",
    "column": "source",
    "type": "kind",
}
"""Other names that an option may be written by."""
_WHOLE_RANGES = {"classes": (2, MOST_CLASSES), "first": (0, 60_000)}
_UPPER_LIMITS = {"positive_weight": 1, "tolerance": 0.05, "class_weights": 2}
_VALUES_OF_TRUE = {"class_weights": 0.5, "dice": 1.0}
"""The numbers that `true` stands for."""
_TRUE = ("true", "yes")
_FALSE = ("false", "no")
_NAME = re.compile(r"[^\W\d_][\w-]{0,63}")
_EXAMPLE = "--tasks segmentation:classes=13 depth:weight=2 normals"


@dataclass(frozen=True, kw_only=True)
class Task:
    """One map that a network predicts, with how its labels are stored, weighed and scored."""

    name: str
    kind: str
    """One of KINDS."""
    source: str
    """The folder or column of its labels."""
    weight: float
    """The weight of its loss."""
    classes: int = 0
    """The number of classes. It is 0 until a table or the labels have given it."""
    first: int = 0
    """The stored value of the first class."""
    ignore: float | None = None
    """The stored value of an unlabelled pixel."""
    scale: float | None = None
    """Stored values are multiplied by it."""
    unit: float = 1.0
    """The depth that the network's head, and the loss, count as 1. Outputs and scores are in the labels' own unit."""
    max_depth: float | None = None
    """Only smaller depths are scored."""
    positive_weight: float = 0.0
    """The weight of an edge pixel in the loss. The other pixels have 1 minus this."""
    tolerance: float = 0.0
    """How far a predicted edge may lie from the true one, as a share of the image's diagonal."""
    rescale: bool = False
    """Whether stored normals are brought to unit length."""
    priority: float = 1.0
    """A factor on its weight, where the weights are automatic."""
    class_weights: float = 0.0
    """A class's pixels count by their share of all, to the power of minus this."""
    dice: float = 0.0
    """The weight of a Dice term in its loss."""
    table: str | None = None
    """The table of classes that its legend comes from."""
    legend: Legend | None = field(default=None, compare=False, repr=False)
    """What its masks' numbers or colours stand for. Without one, the classes are the numbers from `first` on."""
    given: frozenset[str] = field(default=frozenset(), compare=False, repr=False)
    """The options that the user wrote."""
    has_paper_scores: bool = field(default=False, compare=False, repr=False)
    """Whether its masks are scored by the papers' rules. That goes with the data, so the weights do not store it."""

    @cached_property
    def full_legend(self) -> Legend:
        """Its legend or, if it has none, one that names each class by its number."""
        return self.legend or Legend.numbered(self.first, self.classes)

    @property
    def has_classes(self) -> bool:
        """Whether it has a list of classes. Saliency, which always has two, does not."""
        return self.kind in ("classes", "parts")

    @property
    def outputs(self) -> int:
        """The number of channels that the network predicts for it."""
        return self.classes or {"saliency": 2, "normals": 3}.get(self.kind, 1)

    @property
    def label_channels(self) -> int:
        """The number of channels of a decoded label."""
        return 3 if self.kind == "normals" else 1

    def options(self) -> dict[str, Any]:
        """Return the options that describe it in full, without the extras that are at their defaults."""
        extras = [name for name, default in _extras_of(self.kind).items() if getattr(self, name) != default]
        return {name: getattr(self, name) for name in ("kind", "source", "weight", *_OPTIONS[self.kind], *extras)}

    def to_json(self) -> dict[str, Any]:
        """Return the fields that are stored with the weights, without the optional ones that are at their defaults."""
        stored = asdict(self)
        del stored["given"]
        del stored["has_paper_scores"]
        optional = {"priority": 1.0, "unit": 1.0, "legend": None, **_CLASS_EXTRAS}
        for name, default in optional.items():
            if stored[name] == default:
                del stored[name]
        return stored

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Task":
        """Rebuild a task from what `to_json` returned."""
        legend = Legend.from_json(stored["legend"]) if "legend" in stored else None
        return cls(**{**stored, "legend": legend})

    def __str__(self) -> str:
        return task_text(self.name, self.options())


def task_text(name: str, options: Mapping[str, Any]) -> str:
    """Write a task as --tasks takes it."""
    settings = ",".join(f"{option}={value}" for option, value in options.items())
    return f"{name}:{settings}".removesuffix(":")


def kind_of(name: str) -> str | None:
    """Return the kind that the name of a task, folder or column implies, if any."""
    for kind, other_names in KINDS.items():
        if name.lower() in (kind, *other_names):
            return kind
    return None


def parse_tasks(texts: Iterable[str], known: Mapping[str, Task] | None = None) -> tuple[Task, ...]:
    """Parse the words of --tasks. A benchmark's `known` tasks give the options that a text leaves out."""
    tasks = tuple(_parse_task(text, known or {}) for text in texts)
    names = [task.name.lower() for task in tasks]
    for name in names:
        if names.count(name) > 1:
            raise UserError(f"--tasks names {name} twice. Give one of them another name, with source={name}.")
    if len(tasks) > MOST_TASKS:
        raise UserError(f"--tasks names {len(tasks)} tasks, and at most {MOST_TASKS} are possible.")
    return tasks


def _extras_of(kind: str) -> dict[str, Any]:
    return {**_EXTRAS.get(kind, {}), "priority": 1.0}


def _parse_task(text: str, known: Mapping[str, Task]) -> Task:
    name, _, settings = (part.strip() for part in text.partition(":"))
    if not _NAME.fullmatch(name):
        raise UserError(f"{name!r} cannot name a task: use letters, digits, _ and -, as in {_EXAMPLE}.")
    given = _split_options(name, settings)
    if not known:
        return _build_task(name, given, {})
    benchmark_task = known.get(name.lower())
    if benchmark_task is None:
        raise UserError(f"This benchmark has no task {name}. Its tasks: {', '.join(known)}.")
    _refuse_changes(benchmark_task, given)
    return _build_task(name.lower(), given, benchmark_task.options())


def _split_options(name: str, settings: str) -> dict[str, str]:
    """Return the text of each value in OPTION=VALUE,..., by the option's usual spelling."""
    given = {}
    for entry in filter(str.strip, settings.split(",")):
        option, equals, value = entry.partition("=")
        option = option.strip().lower().replace("-", "_")
        option = _SPELLINGS.get(option, option)
        if not equals or option in given:
            raise UserError(f"Task {name}: write each option once, as OPTION=VALUE and not {entry!r}: {_EXAMPLE}.")
        given[option] = value.strip()
    return given


def _refuse_changes(task: Task, given: Mapping[str, str]) -> None:
    """Refuse another value for an option of a benchmark's task that its files decide."""
    for option in sorted(given.keys() - ADJUSTABLE):
        value = given[option]
        if value != str(task.options().get(option)):
            raise UserError(f"Task {task.name}: the benchmark's files decide {option}. Leave out {option}={value}.")


def _build_task(name: str, given: Mapping[str, str], inherited: Mapping[str, Any]) -> Task:
    """Return a task with the `given` options, else those `inherited` from a benchmark, else its kind's defaults."""
    kind = _choose_kind(name, given, inherited)
    given = {option: text for option, text in given.items() if option != "kind"}
    defaults = {"source": name, "weight": WEIGHTS[kind], **_OPTIONS[kind], **_extras_of(kind)}
    options = {**defaults, **inherited, "kind": kind}
    for option, text in given.items():
        if option not in options:
            raise UserError(
                f"Task {name}: {option} is no option of the kind {kind}.{did_you_mean(option, options)} "
                f"It takes {', '.join(options)}."
            )
        try:
            options[option] = _parse_value(option, text)
        except ValueError as error:
            raise UserError(f"Task {name}: {option} is {text!r}; it must be {error}.") from None

    classes_reach_white = "classes" in options and options["first"] + options["classes"] > WHITE
    if classes_reach_white and "ignore" not in given and not inherited:
        options["ignore"] = None
    return Task(name=name, given=frozenset(given), has_paper_scores=bool(inherited), **options)


def _choose_kind(name: str, given: Mapping[str, str], inherited: Mapping[str, Any]) -> str:
    if "kind" in given:
        kind = kind_of(given["kind"])
    else:
        kind = inherited.get("kind") or kind_of(name)
        if kind is None and ("classes" in given or "table" in given):
            kind = "classes"
    if kind is None:
        raise UserError(f"Task {name}: give its kind, one of {', '.join(KINDS)}, as in {name}:kind=depth.")
    return kind


def _parse_value(option: str, text: str) -> Any:
    """Return an option's value, or raise a ValueError that continues the sentence "It must be ..."."""
    word = text.lower()
    if option == "source":
        return text.strip("/")
    if option == "table":
        if not text:
            raise ValueError("a file, cityscapes, voc, camvid or none")
        return word if word in ("none", "labels") else text
    if option == "rescale":
        if word not in (*_TRUE, *_FALSE):
            raise ValueError("true or false")
        return word in _TRUE
    if option in _VALUES_OF_TRUE and word in _TRUE:
        return _VALUES_OF_TRUE[option]
    if option in _VALUES_OF_TRUE and word in (*_FALSE, "none", "0", "0.0"):
        return 0.0
    if option in ("ignore", "max_depth", "scale") and word in ("none", "null", "~", ""):
        return None
    return _checked_number(option, _parse_fraction(text))


def _parse_fraction(text: str) -> float:
    numerator, _, denominator = text.partition("/")
    try:
        return float(Decimal(numerator) / Decimal(denominator or 1))
    except ArithmeticError:
        raise ValueError("a number such as 13, 0.001, 1e-4 or 1/1000") from None


def _checked_number(option: str, number: float) -> float:
    """Return the number if it is in the option's range, as an int where it stands for a stored value or a count."""
    if option in _WHOLE_RANGES:
        lowest, highest = _WHOLE_RANGES[option]
        if not number.is_integer() or not lowest <= number <= highest:
            raise ValueError(f"a whole number from {lowest} to {highest:,}")
        return int(number)
    if option == "ignore":
        if not math.isfinite(number):
            raise ValueError("finite")
        return int(number) if number.is_integer() else number
    limit = _UPPER_LIMITS.get(option, math.inf)
    if not 0 < number < limit:
        raise ValueError(f"above 0 and below {limit}" if option in _UPPER_LIMITS else "above 0")
    return number


@dataclass(frozen=True)
class Benchmark:
    """A data set of the multi-task papers, whose tasks are fixed."""

    folder: str
    """The folder that its archive unpacks to."""
    image_size: tuple[int, int]
    """The height and width of the papers' training crops."""
    tasks: dict[str, Task]


def _benchmark(folder: str, image_size: tuple[int, int], *texts: str) -> Benchmark:
    tasks = {task.name: replace(task, has_paper_scores=True) for task in parse_tasks(texts)}
    return Benchmark(folder, image_size, tasks)


BENCHMARKS = {
    "nyud": _benchmark(
        "NYUDv2",
        (448, 576),
        "semseg:classes=40,first=1,ignore=0",
        "normals:rescale=false",
        "edge:scale=1/255,positive_weight=0.8,tolerance=0.011",
        "depth:max_depth=80",
    ),
    "pascalcontext": _benchmark(
        "PASCALContext",
        (512, 512),
        "semseg:classes=21",
        "human_parts:classes=7",
        "normals:rescale=false",
        "edge:positive_weight=0.95",
        "sal:scale=1/255",
    ),
}
