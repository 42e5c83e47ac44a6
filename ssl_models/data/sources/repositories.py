"""A Hub repository on disk, whose README names its configurations and the files of their splits."""

import glob
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from ssl_models.core.errors import UserError
from ssl_models.core.settings.yaml_files import check_aliases
from ssl_models.data.formats.csv_files import read_text
from ssl_models.data.formats.photos import SUFFIXES
from ssl_models.data.index import WHOLE
from ssl_models.data.sources.archives import ENDINGS

log = logging.getLogger(__name__)

_MOST_BYTES = 16 << 20
_DATA = (*ENDINGS, ".parquet", ".arrow", *(f".{ending}" for ending in SUFFIXES))


def declared_splits(root: Path, paths: Sequence[str], wanted: str | None) -> dict[str, str]:
    """For each of `paths` in the `wanted` or default configuration, its split. Empty if nothing is declared."""
    if "README.md" not in paths and wanted is None:
        return {}
    try:
        found = {str(x["config_name"]): (x, _files(root, set(paths), x)) for x in _configurations(root)}
    except (KeyError, TypeError, AttributeError, yaml.YAMLError, RecursionError) as error:
        raise UserError(
            f"The configs in {root / 'README.md'} are not as the Hub writes them ({error!r}), so its splits are not "
            "known. Fix them, or add --exclude README.md to go by the names of the files."
        ) from None
    here = {name: files for name, (_, files) in found.items() if any(x.lower().endswith(_DATA) for x in files)}
    if wanted is not None and wanted not in here:
        raise UserError(f"{root} has no files of a configuration {wanted!r}. It has: {', '.join(here) or 'none'}.")
    if not here:
        return {}
    defaults = [name for name in here if len(here) == 1 or name == "default" or found[name][0].get("default")]
    if wanted is None and len(defaults) != 1:
        raise UserError(f"{root} has the configurations {', '.join(here)}. Choose one, as in {root}:{next(iter(here))}")
    if len(here) > 1:
        log.info(f"Of the configurations {', '.join(here)} in {root}, {wanted or defaults[0]} is read.")
    return here[wanted or defaults[0]]


def _configurations(root: Path) -> list[Any]:
    file = root / "README.md"
    text = read_text(file, "The card", _MOST_BYTES, "replace").lstrip() if file.is_file() else ""
    front = text[3:].partition("\n---")[0] if text.startswith("---") else ""
    if "\nconfigs:" not in front:
        return []
    root_node: Any = yaml.compose(front, yaml.SafeLoader)
    check_aliases(root_node, file)
    return yaml.safe_load(front)["configs"] or []


def _files(root: Path, present: set[str], configuration: dict[str, Any]) -> dict[str, str]:
    """`data_files` is a pattern, a list of them, or a list of splits with theirs."""
    folder, found = configuration.get("data_dir") or "", dict[str, str]()
    for item in _listed(configuration.get("data_files", "**")):
        split, patterns = (item["split"], item["path"]) if isinstance(item, dict) else (WHOLE, item)
        for pattern in _listed(patterns):
            matches = glob.iglob(os.path.join(folder, pattern), root_dir=root, recursive=True)
            found |= dict.fromkeys(present.intersection(map(os.path.normpath, matches)), str(split))
    return found


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
