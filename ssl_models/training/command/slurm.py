"""Requeueing a SLURM job that a signal has stopped."""

import logging
import os
import re
import subprocess

from ssl_models.core.signals import stop_request

log = logging.getLogger(__name__)

_SCONTROL_SECONDS = 20


def requeue() -> None:
    """Put this job back into the queue, if it is a running batch job and has saved something new.

    A job that is ending already is left alone, since `scancel` sends SIGTERM too. So does a launcher whose other
    process has crashed, and without progress that would repeat for ever.
    """
    job = _job_id()
    if job is None:
        return
    try:
        if re.search(r"JobState=(?!RUNNING)|BatchFlag=0", _scontrol("show", "job", job)):
            return
        if not stop_request.has_progress:
            log.warning(f"SLURM job {job} has failed or saved nothing new, so it is not requeued. Submit it again.")
            return
        log.info(f"Requeueing SLURM job {job}.")
        _scontrol("requeue", job)
    except (OSError, subprocess.SubprocessError) as error:
        reason = getattr(error, "stderr", None) or error
        log.warning(f"SLURM job {job} could not be requeued ({str(reason).strip()}). Submit it again to continue.")


def _job_id() -> str | None:
    if "SLURM_JOB_ID" not in os.environ:
        return None
    if "SLURM_ARRAY_TASK_ID" in os.environ:  # An array's last task has the number of the whole array.
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ["SLURM_JOB_ID"]


def _scontrol(*arguments: str) -> str:
    command = ["scontrol", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=_SCONTROL_SECONDS).stdout
