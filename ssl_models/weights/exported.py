"""The names that other libraries give our tensors, and the way back from an export to the network that it holds."""

import json
import re
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path

import torch
from torch import Tensor

from ssl_models.errors import UserError, check_format_version
from ssl_models.nn.backbones import BackboneSpec, create_backbone
from ssl_models.outputs import kinds_in
from ssl_models.preprocessing import Preprocessing
from ssl_models.weights.files import FILE_NAME, Description, find_weights, read_weights
from ssl_models.weights.pickles import read_numpy_pickle, read_pickled_tensors

FORMAT_VERSION = 1
RECORD_FILE = "export.json"
Rules = Sequence[tuple[str, str]]

TRANSFORMERS_NAMES = [
    (r"^conv1\.", "embedder.embedder.convolution."),
    (r"^bn1\.", "embedder.embedder.normalization."),
    *((rf"^layer{n}\.", f"encoder.stages.{n - 1}.layers.") for n in (1, 2, 3, 4)),
    *((rf"\.conv{n}\.", f".layer.{n - 1}.convolution.") for n in (1, 2, 3)),
    *((rf"\.bn{n}\.", f".layer.{n - 1}.normalization.") for n in (1, 2, 3)),
    (r"downsample\.0", "shortcut.convolution"),
    (r"downsample\.1", "shortcut.normalization"),
]
TORCHVISION_SWIN_NAMES = [
    (r"^patch_embed\.proj", "features.0.0"),
    (r"^patch_embed\.norm", "features.0.2"),
    *((rf"^layers\.{n}\.blocks", f"features.{2 * n + 1}") for n in range(4)),
    *((rf"^layers\.{n}\.downsample", f"features.{2 * n}") for n in range(4)),
    (r"mlp\.fc1", "mlp.0"),
    (r"mlp\.fc2", "mlp.3"),
]
DETECTRON2_NAMES = [
    (r"^(conv1|bn1)\.", r"stem.\1."),
    *((rf"^layer{n}\.", f"res{n + 1}.") for n in (1, 2, 3, 4)),
    (r"\.bn(\d)\.", r".conv\1.norm."),
    (r"downsample\.0", "shortcut"),
    (r"downsample\.1", "shortcut.norm"),
]
MMDETECTION_DEEP_STEM_NAMES = [(r"^conv1\.", "stem."), (r"^bn1\.", "stem.7.")]
_FILES = {"detectron2": "model.pkl", "mmdetection": "model.pth", "onnx": "model.onnx"}
_RULES: dict[str, Rules] = {
    "transformers": TRANSFORMERS_NAMES,
    "torchvision": TORCHVISION_SWIN_NAMES,
    "detectron2": DETECTRON2_NAMES,
    "mmdetection": MMDETECTION_DEEP_STEM_NAMES,
}


def renamed(tensors: Mapping[str, Tensor], rules: Rules) -> dict[str, Tensor]:
    """Apply each (pattern, replacement) in turn to every name."""
    for pattern, replacement in rules:
        tensors = {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}
    return dict(tensors)


def read_stored(location: str | PathLike[str]) -> tuple[Path, dict[str, Tensor], Description | None]:
    """Whatever we wrote, with timm's names, or else a safetensors file from elsewhere."""
    path = Path(location).expanduser()
    folder = path if path.is_dir() else path.parent
    if "an export" in kinds_in(folder) and (found := _read_export(folder, path)):
        return found
    file = find_weights(location)
    return file, *read_weights(file)


def _read_export(folder: Path, asked: Path) -> tuple[Path, dict[str, Tensor], Description] | None:
    """None where the file describes itself."""
    try:
        record = json.loads((folder / RECORD_FILE).read_bytes())
        check_format_version(record["format_version"], FORMAT_VERSION, folder / RECORD_FILE)
        pixels = {name: tuple(x) if isinstance(x, list) else x for name, x in record["preprocessing"].items()}
        spec, preprocessing = BackboneSpec(**record["backbone"]), Preprocessing(**pixels)  # type: ignore[arg-type]
        file = folder / _FILES.get(record["format"], FILE_NAME)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{folder / RECORD_FILE} is damaged ({error!r}). Export the weights again.") from None
    if asked not in (folder, file) or (asked == folder and file.name != FILE_NAME and (folder / FILE_NAME).exists()):
        return None
    if file.suffix == ".onnx":
        raise UserError(f"{file} is an ONNX graph, with its norms folded away. Give the run that it came from.")
    if file.suffix == ".safetensors":
        theirs, own = read_weights(file)
        if own is not None:
            return None
    else:
        theirs = read_numpy_pickle(file, "model") if file.suffix == ".pkl" else read_pickled_tensors(file)
    with torch.device("meta"):
        names = create_backbone(spec).state_dict()
    tensors = {}
    for name, like in names.items():
        (other,) = renamed({name: like}, _RULES.get(record["format"], ()))
        counter = torch.tensor(0) if name.endswith("num_batches_tracked") else None  # Detectron2's file has none.
        if (tensor := theirs.get(other, theirs.get(name, counter))) is not None:
            tensors[name] = tensor
    return file, tensors, Description(method="", backbone=spec, prefix="", preprocessing=preprocessing)
