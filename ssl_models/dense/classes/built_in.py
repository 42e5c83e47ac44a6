"""The tables of classes of public data sets whose downloads hold none."""

import re
from collections.abc import Callable

from ssl_models.dense.classes.cells import UNNUMBERED
from ssl_models.dense.classes.legend import LegendEntry
from ssl_models.dense.classes.tables import ClassTable

_CAMVID = (
    ("sky", (128, 128, 128)),
    ("building", (128, 0, 0)),
    ("pole", (192, 192, 128)),
    ("road", (128, 64, 128)),
    ("pavement", (60, 40, 222)),
    ("tree", (128, 128, 0)),
    ("sign", (192, 128, 128)),
    ("fence", (64, 64, 128)),
    ("car", (64, 0, 128)),
    ("pedestrian", (64, 64, 0)),
    ("bicyclist", (0, 128, 192)),
    ("unlabelled", (0, 0, 0)),
)
_CAMVID_FRAME = re.compile(r"\b(0001TP|0006R0|0016E5|Seq05VD)_f?\d+\.png$", re.IGNORECASE)

CAMVID_VOID = len(_CAMVID) - 1
"""The value of unlabelled pixels in CamVid, which is also its number of classes."""


def is_camvid_frame(path: str) -> bool:
    """Return whether a mask is named as in the 11-class form of CamVid that SegNet's authors published."""
    return bool(_CAMVID_FRAME.search(path))


def _cityscapes() -> ClassTable:
    """Return the label ids of Cityscapes. Those that its benchmark does not score are named void."""
    from torchvision.datasets import Cityscapes

    return tuple(
        LegendEntry(label.id, "void" if label.ignore_in_eval else label.name, label.color)
        for label in Cityscapes.classes
        if label.id >= 0
    )


def _cityscapes_train_ids() -> ClassTable:
    """Return the 19 scored classes of Cityscapes, numbered by their order."""
    return tuple(entry._replace(value=UNNUMBERED) for entry in _cityscapes() if entry.name != "void")


def _voc() -> ClassTable:
    from torchvision.models.segmentation import FCN_ResNet50_Weights

    names = FCN_ResNet50_Weights.DEFAULT.meta["categories"]
    return tuple(LegendEntry(value, name.strip("_")) for value, name in enumerate(names))


def _camvid() -> ClassTable:
    return tuple(LegendEntry(value, name, colour) for value, (name, colour) in enumerate(_CAMVID))


BUILT_IN: dict[str, Callable[[], ClassTable]] = {
    "cityscapes": _cityscapes,
    "cityscapes19": _cityscapes_train_ids,
    "voc": _voc,
    "camvid": _camvid,
}
"""What makes each table, by the name that a user gives for it."""

IMPLIED_BY_PATH = {
    "cityscapes": re.compile(r"_gt(fine|coarse)_(labelids|color)\.png$", re.IGNORECASE),
    "cityscapes19": re.compile(r"_gt(fine|coarse)_labeltrainids\.png$", re.IGNORECASE),
    "voc": re.compile(r"segmentationclass(aug)?/(20\d\d_)?\d{6}\.png$", re.IGNORECASE),
}
"""For a built-in table, the paths of the masks that it belongs to."""
