"""Whether a command would continue the same run that is stored. It compares the identities of the two."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ssl_models.core.errors import UserError
from ssl_models.core.migrations.runs import why_data_may_differ
from ssl_models.core.settings.fields import flag
from ssl_models.core.settings.training import LENGTHS, TrainingConfig
from ssl_models.training.resuming.script_identity import is_same_script, is_upgrade

log = logging.getLogger(__name__)

ANOTHER_FOLDER = "give another --output-dir to start a new run"

Identity = Mapping[str, Any]
"""A run's "method", "script", "settings", fingerprints of its "data", and "total_steps"."""


def check_same_run(
    earlier: Identity, now: Identity, config: TrainingConfig, folder: Path, checkpoint: str | None
) -> None:
    """Refuse to continue the run in `folder` with anything that would change its result.

    Args:
        earlier: The identity that the run has stored.
        now: That of this command.
        config: The settings as the user gave them.
        folder: The run's folder.
        checkpoint: The one that it would continue from, if there is any.
    """
    if earlier["method"] != now["method"]:
        raise UserError(f"{folder} holds a {earlier['method']} run; {ANOTHER_FOLDER}.")
    if config.output.resume is None:  # Whoever names a checkpoint means to continue it with this script.
        _check_script(earlier, now, folder, checkpoint)
    changed_data = [name for name, fingerprint in now["data"].items() if fingerprint != earlier["data"].get(name)]
    _check_settings(earlier, now, config, folder, changed_data)
    if changed_data:
        raise UserError(
            f"The data set of {flag(changed_data[0])} is not the one that the run in {folder} began with: samples were "
            f"added, removed, relabelled or changed{why_data_may_differ(earlier)}. Restore it, or "
            f"{ANOTHER_FOLDER}. With --weights {checkpoint or folder}, that one starts from what this one has learned."
        )
    _check_length(earlier, now, config.output.extend, folder)


def tell_if_script_changed(earlier: Identity, now: Identity) -> None:
    """Say so if a run goes on under a changed script, as it may after an upgrade or with --resume."""
    if now["script"] and not is_same_script(earlier["script"], now["script"]):
        log.info(
            f"{now['script']['name']} has changed since this run began. The steps and scores so far are those of the "
            "earlier code."
        )


def _check_script(earlier: Identity, now: Identity, folder: Path, checkpoint: str | None) -> None:
    earlier_script = earlier["script"]
    if is_same_script(earlier_script, now["script"]) or is_upgrade(earlier_script, now["script"]):
        return
    name = earlier_script["name"] if earlier_script else "another script"
    message = (
        f"The run in {folder} was trained by {name}, and this script, or a module beside it, has other code. "
        f"Its weights and scores are therefore not this script's; {ANOTHER_FOLDER}."
    )
    if checkpoint is not None:
        message += f" To continue the earlier run with the changed code, add --resume {checkpoint}."
    raise UserError(message)


def _check_settings(
    earlier: Identity, now: Identity, config: TrainingConfig, folder: Path, changed_data: list[str]
) -> None:
    unchecked = list(LENGTHS)
    if config.run.gradient_accumulation_steps is None:  # It then follows the number of processes.
        unchecked.append("gradient_accumulation_steps")
    before = earlier["settings"]
    changes = [
        f"  {flag(name)} ({name}) was {_as_typed(before.get(name))} and is now {_as_typed(value)}"
        for name, value in now["settings"].items()
        if name not in unchecked and value != before.get(name)
    ]
    if not changes:
        return
    lines = [
        f"The run in {folder} cannot continue with settings that would change its result:",
        *changes,
        *(f"  The data set of {flag(name)} differs too, and some defaults follow it." for name in changed_data),
        f"Restore them (its config.yaml works as --config), or {ANOTHER_FOLDER}.",
    ]
    raise UserError("\n".join(lines))


def _check_length(earlier: Identity, now: Identity, may_extend: bool, folder: Path) -> None:
    earlier_steps = earlier["total_steps"]
    wanted_steps = now["total_steps"]
    is_longer = wanted_steps > earlier_steps
    if wanted_steps == earlier_steps or (is_longer and may_extend):
        return
    name = next(name for name in LENGTHS if now["settings"][name] is not None)
    remedy = "Add --extend to make it longer on purpose" if is_longer else "Restore its length"
    raise UserError(
        f"The run in {folder} has {earlier_steps:,} steps, but {flag(name)} ({name}) {now['settings'][name]} "
        f"gives {wanted_steps:,}. {remedy}, or {ANOTHER_FOLDER}."
    )


def _as_typed(value: object) -> str:
    """Return a setting's value as it is typed after its flag."""
    return " ".join(map(str, value)) if isinstance(value, list) else str(value)
