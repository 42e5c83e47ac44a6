"""What a network predicts, and how its labels are stored. As text, a task is NAME or NAME:OPTION=VALUE,..."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from decimal import Decimal
from functools import cached_property
from typing import Any

from ssl_models.core.errors import UserError, did_you_mean
from ssl_models.dense.classes.legend import MOST_CLASSES, Legend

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
WEIGHTS = {"classes": 1.0, "parts": 2.0, "saliency": 5.0, "edges": 50.0, "normals": 10.0, "depth": 1.0}
_OPTIONS: dict[str, dict[str, Any]] = {
    "classes": {"classes": 0, "first": 0, "ignore": 255},
    "parts": {"classes": 0, "first": 0, "ignore": 255},
    "saliency": {"ignore": None, "scale": None},
    "edges": {"ignore": None, "scale": None, "positive_weight": 0.9, "tolerance": 0.0075},
    "normals": {"rescale": True},
    "depth": {"ignore": None, "scale": 1.0, "max_depth": None},
}
"""What each kind takes besides `source` and `weight`, with the defaults."""
_OF_CLASSES = {"table": None, "class_weights": 0.0, "dice": 0.0}
_EXTRAS: dict[str, dict[str, Any]] = {
    "classes": _OF_CLASSES,
    "parts": _OF_CLASSES,
    "saliency": {"dice": 0.0},
    "depth": {"unit": 1.0},
}
"""Options that, like `priority`, are written down only where they are set."""
ADJUSTABLE = {"weight", "priority", "class_weights", "dice", "positive_weight", "tolerance", "max_depth", "unit"}
"""The options of a benchmark's task that its files do not decide."""
_SPELLINGS = {"loss_weight": "weight", "ignore_value": "ignore", "ignore_index": "ignore", "num_classes": "classes"}
_SPELLINGS |= {"folder": "source", "column": "source", "type": "kind"}
_EXAMPLE = "--tasks segmentation:classes=13 depth:weight=2 normals"


@dataclass(frozen=True, kw_only=True)
class Task:
    name: str
    kind: str
    source: str
    """The folder or column of its labels."""
    weight: float
    """Of its loss."""
    classes: int = 0
    """0 until a table or the labels have given their number."""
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
    """Of an edge pixel in the loss; the others have the rest."""
    tolerance: float = 0.0
    """How far a predicted edge may lie from the true one, as a share of the image's diagonal."""
    rescale: bool = False
    """Whether stored normals are brought to unit length."""
    priority: float = 1.0
    """Multiplies an automatic weight."""
    class_weights: float = 0.0
    """A class's pixels count by their share of all, to the power of minus this."""
    dice: float = 0.0
    """The weight of a Dice term in its loss."""
    table: str | None = None
    """Where its legend comes from."""
    legend: Legend | None = field(default=None, compare=False, repr=False)
    """Without one, the classes are numbers from `first` on."""
    given: frozenset[str] = field(default=frozenset(), compare=False, repr=False)
    """The options that the user wrote."""
    has_paper_scores: bool = field(default=False, compare=False, repr=False)
    """Whether its masks are scored by the papers' rules. That goes with the data, so the weights do not store it."""

    @cached_property
    def full_legend(self) -> Legend:
        return self.legend or Legend.numbered(self.first, self.classes)

    @property
    def has_classes(self) -> bool:
        return self.kind in ("classes", "parts")

    @property
    def outputs(self) -> int:
        return self.classes or {"saliency": 2, "normals": 3}.get(self.kind, 1)

    @property
    def label_channels(self) -> int:
        return 3 if self.kind == "normals" else 1

    def options(self) -> dict[str, Any]:
        extras = [name for name, unset in _extras(self.kind).items() if getattr(self, name) != unset]
        return {name: getattr(self, name) for name in ("kind", "source", "weight", *_OPTIONS[self.kind], *extras)}

    def to_json(self) -> dict[str, Any]:
        unset = {"priority": 1.0, "unit": 1.0, "legend": None, **_OF_CLASSES}
        stored = {name: value for name, value in asdict(self).items() if name not in ("given", "has_paper_scores")}
        return {name: value for name, value in stored.items() if name not in unset or value != unset[name]}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Task":
        return cls(**{**stored, "legend": Legend.from_json(stored["legend"]) if "legend" in stored else None})

    def __str__(self) -> str:
        return task_text(self.name, self.options())


def _extras(kind: str) -> dict[str, Any]:
    return {**_EXTRAS.get(kind, {}), "priority": 1.0}


def task_text(name: str, options: Mapping[str, Any]) -> str:
    return f"{name}:{','.join(f'{option}={value}' for option, value in options.items())}".removesuffix(":")


def kind_of(name: str) -> str | None:
    return next((kind for kind, others in KINDS.items() if name.lower() in (kind, *others)), None)


def parse_tasks(texts: Iterable[str], known: Mapping[str, Task] | None = None) -> tuple[Task, ...]:
    """A benchmark's `known` tasks give the options that a text leaves out."""
    tasks = tuple(_parse(text, known or {}) for text in texts)
    names = [task.name.lower() for task in tasks]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise UserError(f"--tasks names {repeated} twice. Give one of them another name, with source={repeated}.")
    if len(tasks) > MOST_TASKS:
        raise UserError(f"--tasks names {len(tasks)} tasks, and at most {MOST_TASKS} are possible.")
    return tasks


def _parse(text: str, known: Mapping[str, Task]) -> Task:
    name, _, rest = (part.strip() for part in text.partition(":"))
    if not re.fullmatch(r"[^\W\d_][\w-]{0,63}", name):
        raise UserError(f"{name!r} cannot name a task: use letters, digits, _ and -, as in {_EXAMPLE}.")
    given: dict[str, str] = {}
    for entry in filter(str.strip, rest.split(",")):
        option, equals, value = entry.partition("=")
        option = option.strip().lower().replace("-", "_")
        if not equals or (option := _SPELLINGS.get(option, option)) in given:
            raise UserError(f"Task {name}: write each option once, as OPTION=VALUE and not {entry!r}: {_EXAMPLE}.")
        given[option] = value.strip()
    if known:
        if name.lower() not in known:
            raise UserError(f"This benchmark has no task {name}. Its tasks: {', '.join(known)}.")
        if fixed := set(given) - ADJUSTABLE:
            _refuse_changes(known[name.lower()], {option: given[option] for option in sorted(fixed)})
        name = name.lower()
    return _build(name, given, known[name].options() if known else {})


def _refuse_changes(task: Task, given: Mapping[str, str]) -> None:
    for option, value in given.items():
        if value != str(task.options().get(option)):
            raise UserError(f"Task {task.name}: the benchmark's files decide {option}. Leave out {option}={value}.")


def _build(name: str, given: dict[str, str], inherited: Mapping[str, Any]) -> Task:
    implied = inherited.get("kind") or kind_of(name) or ("classes" if given.keys() & {"classes", "table"} else None)
    kind = kind_of(given.pop("kind")) if "kind" in given else implied
    if kind is None:
        raise UserError(f"Task {name}: give its kind, one of {', '.join(KINDS)}, as in {name}:kind=depth.")
    options = {"source": name, "weight": WEIGHTS[kind], **_OPTIONS[kind], **_extras(kind), **inherited, "kind": kind}
    for option, value in given.items():
        if option not in options:
            raise UserError(
                f"Task {name}: {option} is no option of the kind {kind}.{did_you_mean(option, options)} "
                f"It takes {', '.join(options)}."
            )
        try:
            options[option] = _value(option, value)
        except ValueError as error:
            raise UserError(f"Task {name}: {option} is {value!r}; it must be {error}.") from None
    if "classes" in options and "ignore" not in given and not inherited and options["first"] + options["classes"] > 255:
        options["ignore"] = None
    return Task(name=name, given=frozenset(given), has_paper_scores=bool(inherited), **options)


def _value(option: str, text: str) -> Any:
    """Raises a ValueError that says what was wanted."""
    if option == "source":
        return text.strip("/")
    if option == "table":
        if not text:
            raise ValueError("a file, cityscapes, voc, camvid or none")
        return text.lower() if text.lower() in ("none", "labels") else text
    if option in ("class_weights", "dice") and text.lower() in ("true", "yes", "false", "no", "none", "0"):
        return (0.5 if option == "class_weights" else 1.0) * (text.lower() in ("true", "yes"))
    if option == "rescale":
        if text.lower() not in ("true", "false", "yes", "no"):
            raise ValueError("true or false")
        return text.lower() in ("true", "yes")
    if option in ("ignore", "max_depth", "scale") and text.lower() in ("none", "null", "~", ""):
        return None
    numerator, _, denominator = text.partition("/")
    try:
        number = float(Decimal(numerator) / Decimal(denominator or 1))
    except ArithmeticError:
        raise ValueError("a number such as 13, 0.001, 1e-4 or 1/1000") from None
    low, high = {"classes": (2, MOST_CLASSES), "first": (0, 60_000)}.get(option, (-math.inf, math.inf))
    if math.isfinite(low) and not (number.is_integer() and low <= number <= high):
        raise ValueError(f"a whole number from {low} to {high:,}")
    top = {"positive_weight": 1, "tolerance": 0.05, "class_weights": 2}.get(option, math.inf)
    if not math.isfinite(number) or (option not in ("ignore", "first") and not 0 < number < top):
        raise ValueError("finite" if option == "ignore" else "above 0" + f" and below {top}" * math.isfinite(top))
    return int(number) if option in ("classes", "first", "ignore") and number.is_integer() else number


@dataclass(frozen=True)
class Benchmark:
    folder: str
    image_size: tuple[int, int]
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
