"""Modules and data sets among a call's settings: giving them names, and giving a module its trained weights."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from torch import nn

from ssl_models.backbones.own_module import name_of
from ssl_models.core.errors import UserError
from ssl_models.core.lent import DATASET_PREFIX, lending
from ssl_models.weights.delivery import BACKBONE_FOLDER
from ssl_models.weights.files import FILE_NAME, read_weights

_SETTINGS_FOR_MODULES = ("backbone", "weights", "teacher")
_SETTINGS_FOR_DATA = ("data", "eval_data", "gallery")


@contextmanager
def with_names_for_objects(settings: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the settings with a name in place of each module and each data set. The names hold within the block."""
    with ExitStack() as loans:

        def named(setting: str, value: Any) -> Any:
            if setting in _SETTINGS_FOR_MODULES and isinstance(value, list | tuple):
                return [named(setting, item) for item in value]
            if setting in _SETTINGS_FOR_MODULES and isinstance(value, nn.Module):
                return loans.enter_context(lending(value, name_of(value)))
            if setting in _SETTINGS_FOR_DATA and _is_dataset(value):
                return loans.enter_context(lending(value, DATASET_PREFIX + setting))
            return value

        # The order is fixed, so that two modules of one form get the same names in every call.
        yield {setting: named(setting, value) for setting, value in sorted(settings.items())}


def module_to_train(method: str, settings: Mapping[str, Any]) -> nn.Module | None:
    """Return the module among the settings that a run of `method` would train, if there is one."""
    modules = [settings[name] for name in ("backbone", "weights") if isinstance(settings.get(name), nn.Module)]
    if modules and method in ("multitask", "tca"):
        raise UserError(f"{method} cannot train a module of your own. Name one of timm's networks.")
    return modules[0] if modules else None


def load_trained_weights(module: nn.Module, run_folder: Path) -> None:
    """Give the module the backbone that its run has delivered."""
    tensors, _ = read_weights(run_folder / BACKBONE_FOLDER / FILE_NAME)
    module.load_state_dict(tensors)


def _is_dataset(value: Any) -> bool:
    datasets = sys.modules.get("datasets")  # Whoever has one has imported it.
    if datasets is None:
        return False
    kinds = (datasets.Dataset, datasets.DatasetDict, datasets.IterableDataset, datasets.IterableDatasetDict)
    return isinstance(value, kinds)
