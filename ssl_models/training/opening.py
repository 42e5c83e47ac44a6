"""What is settled before a run touches its folder: its plan, its resolved settings, and where it starts."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ssl_models.config.shared import TrainingConfig
from ssl_models.data.sources import absolute
from ssl_models.data.training_data import RunData
from ssl_models.distributed import on_main, process_count
from ssl_models.errors import UserError
from ssl_models.training.cadence import resolve_output
from ssl_models.training.gradient_exchange import powersgd_rank
from ssl_models.training.plan import DEFAULT_EPOCHS, Plan, make_plan
from ssl_models.training.resume import check_same_run, find_earlier_work, shaping_settings
from ssl_models.training.run_folder import recorded_precision

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Opening:
    config: TrainingConfig
    """As `config.yaml` holds it: it repeats the run from any working directory."""
    plan: Plan
    identity: dict[str, Any]
    """What `check_same_run` compares."""
    checkpoint: tuple[Path, dict[str, Any]] | None
    """The folder to continue from, and its state."""
    summary: dict[str, Any] | None
    """Set if the run has already finished."""
    precision: str | None = None
    """What the run of `checkpoint` trained in, if that is known."""


def open_run(config: TrainingConfig, folder: Path, data: RunData, method: str) -> Opening:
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
        "data": on_main(data.fingerprints),
        "total_steps": plan.total_steps,
    }
    for record in records:
        check_same_run(record, identity, config, folder)

    if summary and summary["step"] == plan.total_steps and config.output.resume is None:
        return Opening(config=resolved, plan=plan, identity=identity, checkpoint=None, summary=summary)
    if summary and not state:
        raise UserError(f"The run in {folder} has no checkpoint left to extend. Start another from it with --weights.")
    if accumulation not in (None, plan.accumulation_steps):
        log.warning(
            f"Each step now has {plan.accumulation_steps} part(s), not {accumulation}. The samples are the same, "
            "but BatchNorm sees them in other groups, so the weights will differ from an unbroken run's."
        )
    checkpoint = (Path(earlier["checkpoint"]).expanduser(), state) if state else None
    precision = on_main(lambda: recorded_precision(checkpoint[0].absolute().parent.parent)) if checkpoint else None
    return Opening(
        config=resolved, plan=plan, identity=identity, checkpoint=checkpoint, summary=None, precision=precision
    )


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
