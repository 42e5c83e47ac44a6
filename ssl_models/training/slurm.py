"""Putting a stopped job back into SLURM's queue."""

import logging
import os
import re
import subprocess

log = logging.getLogger(__name__)


def requeue() -> None:
    """Does nothing outside a batch job, or in one that is ending already: `scancel` sends SIGTERM too."""
    if (job := os.environ.get("SLURM_JOB_ID")) is None:
        return
    if "SLURM_ARRAY_TASK_ID" in os.environ:  # An array's last task has the number of the whole array.
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    try:
        if re.search(r"JobState=(?!RUNNING)|BatchFlag=0", _scontrol("show", "job", job)):
            return
        log.info(f"Requeueing SLURM job {job}.")
        _scontrol("requeue", job)
    except (OSError, subprocess.SubprocessError) as error:
        reason = getattr(error, "stderr", None) or error
        log.warning(f"SLURM job {job} could not be requeued ({str(reason).strip()}). Submit it again to continue.")


def _scontrol(*arguments: str) -> str:
    return subprocess.run(["scontrol", *arguments], capture_output=True, text=True, check=True, timeout=20).stdout
