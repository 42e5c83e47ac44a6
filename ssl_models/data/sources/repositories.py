"""A Hub repository on disk, whose README names its configurations and the files of their splits."""

import glob
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from ssl_models.core.errors import UserError
from ssl_models.core.settings.yaml_files import check_aliases
from ssl_models.data.formats.csv_files import read_text
from ssl_models.data.formats.photos import SUFFIXES
from ssl_models.data.index import WHOLE
from ssl_models.data.sources import archives

log = logging.getLogger(__name__)

_MAX_README_BYTES = 16 << 20
_DATA_ENDINGS = (*archives.ENDINGS, ".parquet", ".arrow", *(f".{suffix}" for suffix in SUFFIXES))


class _Configuration(NamedTuple):
    """One of the subsets or versions that a repository offers."""

    split_of_path: dict[str, str]
    """For those of its files that are on disk."""
    is_default: bool


def declared_splits(root: Path, paths: Sequence[str], wanted: str | None) -> dict[str, str]:
    """Return the split of each of `paths` in the `wanted` or default configuration. Empty if none is declared."""
    if "README.md" not in paths and wanted is None:
        return {}
    with_data = {
        name: configuration
        for name, configuration in _read_configurations(root, paths).items()
        if any(path.lower().endswith(_DATA_ENDINGS) for path in configuration.split_of_path)
    }
    if wanted is not None and wanted not in with_data:
        raise UserError(f"{root} has no files of a configuration {wanted!r}. It has: {', '.join(with_data) or 'none'}.")
    if not with_data:
        return {}
    chosen = _default_name(root, with_data) if wanted is None else wanted
    if len(with_data) > 1:
        log.info(f"Of the configurations {', '.join(with_data)} in {root}, {chosen} is read.")
    return with_data[chosen].split_of_path


def _default_name(root: Path, configurations: Mapping[str, _Configuration]) -> str:
    """Return the name of the only configuration, or of the only one that is marked as the default."""
    names = list(configurations)
    if len(names) == 1:
        return names[0]
    defaults = [name for name in names if name == "default" or configurations[name].is_default]
    if len(defaults) != 1:
        raise UserError(f"{root} has the configurations {', '.join(names)}. Choose one, as in {root}:{names[0]}")
    return defaults[0]


def _read_configurations(root: Path, paths: Sequence[str]) -> dict[str, _Configuration]:
    readme = root / "README.md"
    try:
        return {
            str(entry["config_name"]): _Configuration(_split_of_path(root, paths, entry), bool(entry.get("default")))
            for entry in _config_entries(readme)
        }
    except (KeyError, TypeError, AttributeError, yaml.YAMLError, RecursionError) as error:
        raise UserError(
            f"The configs in {readme} are not as the Hub writes them ({error!r}), so its splits are not "
            "known. Fix them, or add --exclude README.md to go by the names of the files."
        ) from None


def _config_entries(readme: Path) -> list[Any]:
    """Return the list under `configs` in the YAML with which a README begins."""
    if not readme.is_file():
        return []
    text = read_text(readme, "The card", _MAX_README_BYTES, "replace").lstrip()
    if not text.startswith("---"):
        return []
    front_matter = text.removeprefix("---").partition("\n---")[0]
    if "\nconfigs:" not in front_matter:
        return []
    root_node: Any = yaml.compose(front_matter, yaml.SafeLoader)
    check_aliases(root_node, readme)
    return yaml.safe_load(front_matter)["configs"] or []


def _split_of_path(root: Path, paths: Sequence[str], entry: dict[str, Any]) -> dict[str, str]:
    """Return the split of each of `paths` that a configuration's `data_files` matches.

    `data_files` is a pattern, a list of patterns, or a list of splits with their patterns.
    """
    present = set(paths)
    folder = entry.get("data_dir") or ""
    split_of_path: dict[str, str] = {}
    for item in _as_list(entry.get("data_files", "**")):
        split = item["split"] if isinstance(item, dict) else WHOLE
        patterns = item["path"] if isinstance(item, dict) else item
        for pattern in _as_list(patterns):
            matches = glob.iglob(os.path.join(folder, pattern), root_dir=root, recursive=True)
            split_of_path |= dict.fromkeys(present.intersection(map(os.path.normpath, matches)), str(split))
    return split_of_path


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
