"""The vision network inside any model that transformers can load: a tower of CLIP, a detector's backbone, or all of it.

No code that came with a model is ever run.
"""

import inspect
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ssl_models.backbones.building import fit_size
from ssl_models.backbones.spec import BackboneSpec
from ssl_models.backbones.transformers_network import (
    NAME_PREFIX,
    TOWER_PREFIX,
    describe_tower,
    import_transformers,
    model_class_named,
)
from ssl_models.core.errors import UserError, short_reason
from ssl_models.weights.files import ModelMetadata
from ssl_models.weights.image_processors import preprocessing_of

_INNER_CONFIGS = ("vision_config", "backbone_config", "encoder")
"""Where the config of a model with several parts has that of its vision network."""


@contextmanager
def reading_with_transformers(source: object) -> Iterator[Any]:
    """Yield the library, kept quiet. Its failures become a `UserError` about `source`."""
    transformers = import_transformers(source)
    verbosity = transformers.logging.get_verbosity()
    had_bars = transformers.logging.is_progress_bar_enabled()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        with torch.random.fork_rng(devices=[]):
            yield transformers
    except (UserError, MemoryError):
        raise
    except Exception as error:  # Its errors share no base class.
        reason = short_reason(error)
        raise UserError(
            f"transformers cannot load {source}: {reason}\nIt may need a newer transformers. Code that comes with a "
            "model is never run here; if you trust it, load the model yourself, and give it to ssl_models.train."
        ) from error
    finally:
        transformers.logging.set_verbosity(verbosity)
        if had_bars:
            transformers.logging.enable_progress_bar()


def load_whole_model(transformers: Any, location: str | Path, revision: str | None = None) -> tuple[Any, set[str]]:
    """Return a model in the class that saved it, with any head, and the names of the tensors that its files lack."""
    config = transformers.AutoConfig.from_pretrained(location, revision=revision, trust_remote_code=False)
    class_name = (config.architectures or ["AutoModel"])[0]
    model_class = model_class_named(transformers, class_name) or transformers.AutoModel
    model, report = model_class.from_pretrained(
        location,
        revision=revision,
        config=config,
        dtype=torch.float32,
        output_loading_info=True,
        trust_remote_code=False,
    )
    return model, set(report["missing_keys"])


def find_tower(transformers: Any, model: Any) -> tuple[str, Any]:
    """Return a model's vision network, after the prefix of its tensors' names. It may be one of timm's."""
    inner_configs = (getattr(model.config, name, None) for name in _INNER_CONFIGS)
    inner_config = next((config for config in inner_configs if isinstance(config, transformers.PretrainedConfig)), None)
    config_class = type(model.config if inner_config is None else inner_config)
    found = []
    for name, module in model.named_modules():
        if hasattr(module, "feature_info") and hasattr(module, "pretrained_cfg"):
            return f"{name}.", module
        is_of_config = isinstance(module, transformers.PreTrainedModel) and type(module.config) is config_class
        if is_of_config and "pixel_values" in inspect.signature(module.forward).parameters:
            found.append((f"{name}." if name else "", module))
    if not found:
        raise UserError(f"transformers' {model.config.model_type} has no network for images. Give other --weights.")
    return found[-1]  # The innermost, which has no head.


def read_tower(folder: Path) -> tuple[dict[str, Tensor], ModelMetadata]:
    """Return the tensors and the metadata of the vision network in a folder of transformers."""
    with reading_with_transformers(folder) as transformers:
        model, missing = load_whole_model(transformers, folder)
        prefix, tower = find_tower(transformers, model)
        tensors = tower.state_dict()
        lacking = {name.removeprefix(prefix) for name in missing if name.startswith(prefix)}
        if isinstance(tower, transformers.PreTrainedModel):
            options = _options_of(tower, lacking)
            description = json.dumps(describe_tower(tower, options), sort_keys=True)
            channels = getattr(tower.config, "num_channels", 3)
            if channels != 3:
                raise UserError(f"{folder} takes {channels} channel(s), and only RGB networks can be read.")
            spec = BackboneSpec(name=NAME_PREFIX + tower.config.model_type, arguments=description)
            lacking = {name for name in lacking if not (options and name.startswith("pooler."))}
            tensors = {
                TOWER_PREFIX + name: tensor for name, tensor in tensors.items() if not _is_dropped(name, options)
            }
        else:
            spec = BackboneSpec(name=tower.pretrained_cfg["architecture"], output_stride=_dilated_stride(model.config))
        if lacking:
            raise UserError(f"{folder} lacks tensors of its network, such as {min(lacking)}. Download it again.")
        processor = _processor_settings(transformers, folder)
        own_config = tower.config if isinstance(tower, transformers.PreTrainedModel) else model.config
        preprocessing = preprocessing_of(processor, own_config.to_dict(), folder)

    metadata = ModelMetadata(
        method="",
        backbone=fit_size(spec, preprocessing.image_size),
        prefix="",
        preprocessing=preprocessing,
        settings={"model_type": model.config.model_type},
    )
    return tensors, metadata


def _options_of(tower: nn.Module, lacking: set[str]) -> dict[str, Any]:
    """Return its constructor's arguments. A pooler that was never trained would give random features."""
    if "add_pooling_layer" not in inspect.signature(type(tower).__init__).parameters:
        return {}
    has_trained_pooler = getattr(tower, "pooler", None) is not None and not any("pooler." in name for name in lacking)
    return {} if has_trained_pooler else {"add_pooling_layer": False}


def _is_dropped(name: str, options: Mapping[str, Any]) -> bool:
    return bool(options) and name.startswith("pooler.")


def _dilated_stride(config: Any) -> int | None:
    return getattr(getattr(config, "backbone_config", None), "output_stride", None)


def _processor_settings(transformers: Any, folder: Path) -> dict[str, Any]:
    try:
        return transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False).to_dict()
    except OSError:
        raise UserError(
            f"{folder} has no image processor, so it is not known how to prepare its images. Save one beside it: "
            "AutoImageProcessor.from_pretrained(ITS_BASE_MODEL).save_pretrained(FOLDER)."
        ) from None
