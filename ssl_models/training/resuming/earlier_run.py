"""What the run that a command would continue has stored, and the settings that the command inherits from it."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from ssl_models.core.errors import check_format_version
from ssl_models.core.migrations.runs import upgrade_state, upgrade_summary
from ssl_models.core.settings.resolution import inherit_from_stored_run
from ssl_models.core.settings.training import TrainingConfig
from ssl_models.training.run_folder import choose_folder
from ssl_models.training.saving.checkpoints import FORMAT_VERSION, STATE_FILE, SUMMARY_FILE, Checkpoints

C = TypeVar("C", bound=TrainingConfig)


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
    """Give the settings that the user has never chosen the values that the run began with, if it has begun."""
    return inherit_from_stored_run(config, stored_identity(config))
