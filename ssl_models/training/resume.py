"""Where a run starts, with which plan and settings, and whether it is still the same run."""

import json
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ssl_models.core.distributed import on_main, process_count
from ssl_models.core.errors import UserError, check_format_version
from ssl_models.core.migrations.runs import upgrade_summary, why_data_may_differ
from ssl_models.core.settings.fields import flag
from ssl_models.core.settings.training import LENGTHS, OutputConfig, TrainingConfig
from ssl_models.data.loading.training_data import RunData, TrainingData
from ssl_models.data.sources.locating import absolute
from ssl_models.training.checkpoints import FORMAT_VERSION, SUMMARY_FILE, Checkpoints, DamagedCheckpoint, read_state
from ssl_models.training.earlier_run import shaping_settings
from ssl_models.training.gradient_exchange import powersgd_rank
from ssl_models.training.plan import DEFAULT_EPOCHS, Plan, make_plan, resolve_output
from ssl_models.weights.files import FILE_NAME

log = logging.getLogger(__name__)

_ANOTHER_FOLDER = "give another --output-dir to start a new run"


def find_earlier_work(folder: Path, output: OutputConfig) -> dict[str, Any]:
    """Changes nothing. Returns, each as None if there is none:

    "summary" of a finished run; the "checkpoint" to continue from and its "state"; and the "own" newest state
    of this folder, which differs from that when `--resume` is given.
    """
    found: dict[str, Any] = {"summary": _read_summary(folder), "checkpoint": None, "state": None, "own": None}
    damaged = []
    for checkpoint in Checkpoints(folder).newest_first():
        try:
            state = read_state(checkpoint)
        except DamagedCheckpoint as error:
            log.warning(f"The checkpoint {checkpoint} is damaged ({error}), so the one before it is tried.")
            damaged.append(checkpoint)
        else:
            found.update(checkpoint=str(checkpoint), state=state, own=state)
            break
    # A requeued job repeats its command line, and must not go back to where it was first told to start.
    requeued = int(os.environ.get("SLURM_RESTART_COUNT", "0")) > 0 and found["state"] is not None
    if output.resume is not None and not requeued:
        found.update(checkpoint=output.resume, state=_read_chosen(Path(output.resume).expanduser()))
    elif found["state"] is None and found["summary"] is None:
        if damaged:
            raise UserError(f"Every checkpoint in {damaged[0].parent} is damaged. Restore one, or {_ANOTHER_FOLDER}.")
        if (folder / FILE_NAME).exists():
            raise UserError(f"{folder} holds a {FILE_NAME} that a run would overwrite. Move it, or {_ANOTHER_FOLDER}.")
    return found


def _read_chosen(checkpoint: Path) -> dict[str, Any]:
    try:
        return read_state(checkpoint)
    except DamagedCheckpoint as error:
        raise UserError(
            f"--resume is {checkpoint}, which is not a whole checkpoint ({error}). "
            "Give a folder such as RUN/checkpoints/step-100, or leave it out to continue from the newest."
        ) from None


def _read_summary(folder: Path) -> dict[str, Any] | None:
    try:
        summary = json.loads((folder / SUMMARY_FILE).read_bytes())
        check_format_version(summary["format_version"], FORMAT_VERSION, folder / SUMMARY_FILE)
        summary = upgrade_summary(summary)
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return summary if (folder / FILE_NAME).is_file() else None


def check_same_run(
    earlier: Mapping[str, Any], now: Mapping[str, Any], config: TrainingConfig, folder: Path, checkpoint: str | None
) -> None:
    """Compare two identities: "method", "settings", "data" fingerprints and "total_steps"."""
    if earlier["method"] != now["method"]:
        raise UserError(f"{folder} holds a {earlier['method']} run; {_ANOTHER_FOLDER}.")
    before = earlier["settings"]
    unchecked = (*LENGTHS, "gradient_accumulation_steps") if config.run.gradient_accumulation_steps is None else LENGTHS
    changes = [
        f"  {flag(name)} ({name}) was {_shown(before.get(name))} and is now {_shown(value)}"
        for name, value in now["settings"].items()
        if name not in unchecked and value != before.get(name)
    ]
    other_data = [name for name, fingerprint in now["data"].items() if fingerprint != earlier["data"].get(name)]
    if changes:
        changes += [f"  The data set of {flag(name)} differs too, and some defaults follow it." for name in other_data]
        raise UserError(
            f"The run in {folder} cannot continue with settings that would change its result:\n"
            + "\n".join(changes)
            + f"\nRestore them (its config.yaml works as --config), or {_ANOTHER_FOLDER}."
        )
    if other_data:
        raise UserError(
            f"The data set of {flag(other_data[0])} is not the one that the run in {folder} began with: samples were "
            f"added, removed, relabelled or changed{why_data_may_differ(earlier)}. Restore it, or "
            f"{_ANOTHER_FOLDER}. With --weights {checkpoint or folder}, that one starts from what this one has learned."
        )
    was, wanted = earlier["total_steps"], now["total_steps"]
    if wanted < was or (wanted > was and not config.output.extend):
        name = next(name for name in LENGTHS if now["settings"][name] is not None)
        remedy = "Add --extend to make it longer on purpose" if wanted > was else "Restore its length"
        raise UserError(
            f"The run in {folder} has {was:,} steps, but {flag(name)} ({name}) {now['settings'][name]} "
            f"gives {wanted:,}. {remedy}, or {_ANOTHER_FOLDER}."
        )


def _shown(value: object) -> str:
    return " ".join(map(str, value)) if isinstance(value, list) else str(value)


@dataclass(frozen=True, kw_only=True)
class RunStart:
    config: TrainingConfig
    """As `config.yaml` holds it: it repeats the run from any working directory."""
    plan: Plan
    identity: dict[str, Any]
    """What `check_same_run` compares."""
    checkpoint: tuple[Path, dict[str, Any]] | None
    """The folder to continue from, and its state."""
    summary: dict[str, Any] | None
    """Set if the run has already finished."""


def open_run(config: TrainingConfig, folder: Path, data: RunData, method: str) -> RunStart:
    """Refuses to continue a run that is no longer the same. All processes call it."""
    earlier = on_main(lambda: find_earlier_work(folder, config.output))
    state, summary = earlier["state"], earlier["summary"]
    records = [record["identity"] for record in (state, earlier["own"], summary) if record]
    accumulation = records[0]["settings"]["gradient_accumulation_steps"] if records else None
    plan = make_plan(config.run, data.epoch_samples, process_count(), accumulation, data.unit)
    resolved = _resolve(config, plan, folder)
    identity = {
        "method": method,
        "settings": shaping_settings(resolved),
        "chosen": records[0]["chosen"] if records else list(config.chosen),
        "data": on_main(data.fingerprints),
        "split": data.division.record if isinstance(data, TrainingData) and data.division else None,
        "total_steps": plan.total_steps,
    }
    for record in records:
        check_same_run(record, identity, config, folder, earlier["checkpoint"])

    if summary and summary["step"] == plan.total_steps and config.output.resume is None:
        return RunStart(config=resolved, plan=plan, identity=identity, checkpoint=None, summary=summary)
    if summary and not state:
        raise UserError(f"The run in {folder} has no checkpoint left to extend. Start another from it with --weights.")
    if accumulation not in (None, plan.accumulation_steps):
        log.warning(
            f"Each step now has {plan.accumulation_steps} micro-batch(es), not {accumulation}. The samples are the "
            "same, but BatchNorm sees them in other groups, so the weights will differ from an unbroken run's."
        )
    checkpoint = (Path(earlier["checkpoint"]).expanduser(), state) if state else None
    return RunStart(config=resolved, plan=plan, identity=identity, checkpoint=checkpoint, summary=None)


def _resolve(config: TrainingConfig, plan: Plan, folder: Path) -> TrainingConfig:
    data, eval_data = (place and absolute(place) for place in (config.data.data, config.data.eval_data))
    return replace(
        config,
        data=replace(config.data, data=data, eval_data=eval_data),
        run=replace(
            config.run,
            epochs=None if config.run.max_steps else config.run.epochs or DEFAULT_EPOCHS,
            batch_size=plan.batch_size,
            gradient_accumulation_steps=plan.accumulation_steps,
            powersgd_rank=powersgd_rank(config.run),
        ),
        output=replace(
            resolve_output(config.output, plan), output_dir=str(folder), resume=None, extend=False, profile=False
        ),
    )
