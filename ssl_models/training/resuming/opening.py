"""Where a run starts, and with which plan and settings."""

import json
import logging
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypedDict

from ssl_models.core.distributed import on_main, process_count
from ssl_models.core.errors import UserError, check_format_version
from ssl_models.core.migrations.runs import upgrade_summary
from ssl_models.core.settings.resolution import shaping_settings
from ssl_models.core.settings.training import OutputConfig, TrainingConfig
from ssl_models.data.loading.training_data import RunData, TrainingData
from ssl_models.data.sources.locating import absolute
from ssl_models.training.plan import Plan, epochs_of, make_plan, resolve_output
from ssl_models.training.resuming.same_run import ANOTHER_FOLDER, check_same_run, tell_if_script_changed
from ssl_models.training.resuming.script_identity import ScriptIdentity
from ssl_models.training.saving.checkpoints import (
    FORMAT_VERSION,
    SUMMARY_FILE,
    Checkpoints,
    DamagedCheckpoint,
    read_state,
)
from ssl_models.training.updates.powersgd import powersgd_rank
from ssl_models.weights.files import FILE_NAME

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class RunStart:
    """Where a command takes up its run."""

    config: TrainingConfig
    """The settings as `config.yaml` holds them, which repeat the run from any working directory."""

    plan: Plan

    identity: dict[str, Any]
    """What must stay the same for a later command to continue the run."""

    checkpoint: tuple[Path, dict[str, Any]] | None = None
    """The folder to continue from, and its state."""

    summary: dict[str, Any] | None = None
    """The content of `summary.json`, if the run has already finished."""


class _EarlierWork(TypedDict):
    """What earlier commands have left. It is JSON, since the main process sends it to the others."""

    summary: dict[str, Any] | None
    """That of a finished run."""

    checkpoint: str | None
    """The folder to continue from."""

    state: dict[str, Any] | None
    """The state in that folder."""

    newest_state: dict[str, Any] | None
    """The newest state in the run's own folder, which is another one if --resume is given."""


def open_run(
    config: TrainingConfig, folder: Path, data: RunData, method: str, script: ScriptIdentity | None
) -> RunStart:
    """Find where the run starts, and refuse to continue one that is no longer the same. All processes call it."""
    earlier = on_main(lambda: _find_earlier_work(folder, config.output))
    state = earlier["state"]
    summary = earlier["summary"]
    earlier_identities = [record["identity"] for record in (state, earlier["newest_state"], summary) if record]
    continued = earlier_identities[0] if earlier_identities else None

    earlier_accumulation = continued["settings"]["gradient_accumulation_steps"] if continued else None
    plan = make_plan(config.run, data.epoch_samples, process_count(), earlier_accumulation, data.unit)
    resolved = _resolve(config, plan, folder)
    identity = {
        "method": method,
        "script": script,
        "settings": shaping_settings(resolved),
        "chosen": continued["chosen"] if continued else list(config.chosen),
        "data": on_main(data.fingerprints),
        "split": data.division.record if isinstance(data, TrainingData) and data.division else None,
        "total_steps": plan.total_steps,
    }
    for earlier_identity in earlier_identities:
        check_same_run(earlier_identity, identity, config, folder, earlier["checkpoint"])
    if continued:
        tell_if_script_changed(continued, identity)

    start = RunStart(config=resolved, plan=plan, identity=identity)
    if summary and summary["step"] == plan.total_steps and config.output.resume is None:
        return replace(start, summary=summary)
    if summary and not state:
        raise UserError(f"The run in {folder} has no checkpoint left to extend. Start another from it with --weights.")
    if not state or not earlier["checkpoint"]:
        return start
    if earlier_accumulation != plan.accumulation_steps:
        log.warning(
            f"Each step now has {plan.accumulation_steps} micro-batch(es), not {earlier_accumulation}. The samples are "
            "the same, but BatchNorm sees them in other groups, so the weights will differ from an unbroken run's."
        )
    return replace(start, checkpoint=(Path(earlier["checkpoint"]).expanduser(), state))


def _find_earlier_work(folder: Path, output: OutputConfig) -> _EarlierWork:
    """Look for a summary and for the checkpoint to continue from. Nothing is changed."""
    work = _EarlierWork(summary=_read_summary(folder), checkpoint=None, state=None, newest_state=None)
    checkpoints = Checkpoints(folder)
    for checkpoint in checkpoints.newest_first():
        try:
            state = read_state(checkpoint)
        except DamagedCheckpoint as error:
            log.warning(f"The checkpoint {checkpoint} is damaged ({error}), so the one before it is tried.")
        else:
            work.update({"checkpoint": str(checkpoint), "state": state, "newest_state": state})
            break

    # A requeued job repeats its command line, and must not go back to where it was first told to start.
    is_requeued = int(os.environ.get("SLURM_RESTART_COUNT", "0")) > 0 and work["state"] is not None
    if output.resume is not None and not is_requeued:
        work.update({"checkpoint": output.resume, "state": _read_chosen_state(Path(output.resume).expanduser())})
    elif work["state"] is None and work["summary"] is None:
        if checkpoints.newest_first():
            raise UserError(f"Every checkpoint in {checkpoints.folder} is damaged. Restore one, or {ANOTHER_FOLDER}.")
        if (folder / FILE_NAME).exists():
            raise UserError(f"{folder} holds a {FILE_NAME} that a run would overwrite. Move it, or {ANOTHER_FOLDER}.")
    return work


def _read_chosen_state(checkpoint: Path) -> dict[str, Any]:
    try:
        return read_state(checkpoint)
    except DamagedCheckpoint as error:
        raise UserError(
            f"--resume is {checkpoint}, which is not a whole checkpoint ({error}). "
            "Give a folder such as RUN/checkpoints/step-100, or leave it out to continue from the newest."
        ) from None


def _read_summary(folder: Path) -> dict[str, Any] | None:
    """Return the summary of a finished run. A run whose summary or weights are missing has not finished."""
    file = folder / SUMMARY_FILE
    try:
        summary = json.loads(file.read_bytes())
        check_format_version(summary["format_version"], FORMAT_VERSION, file)
        summary = upgrade_summary(summary)
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return summary if (folder / FILE_NAME).is_file() else None


def _resolve(config: TrainingConfig, plan: Plan, folder: Path) -> TrainingConfig:
    """Return the settings with absolute paths and the plan's values, and without those that apply to one command."""
    data = replace(
        config.data,
        data=config.data.data and absolute(config.data.data),
        eval_data=config.data.eval_data and absolute(config.data.eval_data),
    )
    run = replace(
        config.run,
        epochs=None if config.run.max_steps else epochs_of(config.run),
        batch_size=plan.batch_size,
        gradient_accumulation_steps=plan.accumulation_steps,
        powersgd_rank=powersgd_rank(config.run),
    )
    output = resolve_output(config.output, plan)
    output = replace(
        output, output_dir=str(folder), resume=None, extend=False, profile=False, push_to_hub=None, hub_public=False
    )
    return replace(config, data=data, run=run, output=output)
