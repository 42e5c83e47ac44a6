"""What the run that a command would continue has stored, and the settings that the command inherits from it."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from ssl_models.core.errors import check_format_version
from ssl_models.core.migrations.runs import upgrade_state, upgrade_summary
from ssl_models.core.settings.fields import build, flatten, leaves
from ssl_models.core.settings.training import TrainingConfig
from ssl_models.training.checkpoints import FORMAT_VERSION, STATE_FILE, SUMMARY_FILE, Checkpoints
from ssl_models.training.run_folder import choose_folder

C = TypeVar("C", bound=TrainingConfig)


def shaping_settings(config: TrainingConfig) -> dict[str, Any]:
    """Return the settings that can change a run's result."""
    free = {field.name for field, _ in leaves(type(config)) if field.metadata.get("free")}
    return {name: value for name, value in flatten(config).items() if name not in free}


def chosen_settings(config: TrainingConfig) -> dict[str, Any]:
    """Return the settings to which a flag or recipe has given another value than their default."""
    defaults = flatten(type(config)())
    return {name: value for name, value in flatten(config).items() if value != defaults[name]}


def stored_identity(config: TrainingConfig) -> dict[str, Any] | None:
    """Return the identity of the run that `config` would continue, or None if it would begin one.

    This only looks ahead. `open_run` checks the files, and refuses a run that is no longer the same.
    """
    for file in _identity_files(config):
        with suppress(OSError, ValueError, KeyError, TypeError):
            record = json.loads(file.read_bytes())
            check_format_version(record["format_version"], FORMAT_VERSION, file)
            upgrade = upgrade_summary if file.name == SUMMARY_FILE else upgrade_state
            identity = upgrade(record)["identity"]
            return identity if identity["method"] == config.method else None
    return None


def _identity_files(config: TrainingConfig) -> Iterator[Path]:
    """Yield the files that may hold the run's identity, in the order in which a resume would take them."""
    if config.output.resume is not None:
        yield Path(config.output.resume).expanduser() / STATE_FILE
    folder = choose_folder(config)
    for checkpoint in Checkpoints(folder).newest_first():
        yield checkpoint / STATE_FILE
    yield folder / SUMMARY_FILE


def with_stored_settings(config: C) -> C:
    """Give the settings that the user has never chosen the values that the run began with.

    A default may thus change without stopping earlier runs. A flag that began the run and is now left out is not
    inherited, since the user may mean a new run without it; `open_run` then names the difference.
    """
    chosen = chosen_settings(config)
    shaping = shaping_settings(config)
    identity = stored_identity(config)
    if identity is None:
        return replace(config, chosen=tuple(name for name in chosen if name in shaping))
    stored = {name: value for name, value in identity["settings"].items() if name in shaping}
    # The plan keeps the accumulation by itself, where the number of processes allows it.
    not_inherited = {"gradient_accumulation_steps", *identity["chosen"], *type(config).displaced_by(chosen, stored)}
    inherited = {name: value for name, value in stored.items() if name not in not_inherited}
    return build(type(config), flatten(config) | inherited | chosen)
