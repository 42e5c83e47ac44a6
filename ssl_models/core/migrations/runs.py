"""A checkpoint's `state.json` and a finished run's `summary.json`."""

from collections.abc import Mapping
from typing import Any

from ssl_models.core.migrations import settings

_EMPTY_TALLY = {"names": [], "sums": [0.0], "terms": [0.0], "counts": [0, 0, 0]}
"""The running sums of an epoch's losses, as they are stored before its first step."""


def upgrade_state(state: dict[str, Any]) -> dict[str, Any]:
    """Return a checkpoint's `state.json` in today's form."""
    if state["format_version"] > 1:
        return state
    updater = {"epoch_tally": _EMPTY_TALLY, **state["updater"]}
    return {**state, "identity": _upgrade_identity(state["identity"]), "updater": updater}


def upgrade_summary(summary: dict[str, Any]) -> dict[str, Any]:
    """Return a finished run's `summary.json` in today's form."""
    if summary["format_version"] > 1:
        return summary
    return {**summary, "identity": _upgrade_identity(summary["identity"])}


def why_data_may_differ(identity: Mapping[str, Any]) -> str:
    """Return a further cause, for the message that refuses a run whose data has another fingerprint now.

    It is empty unless the run is one of format 1 on images.
    """
    is_of_format_1 = identity["split"] is None
    if not is_of_format_1 or identity["method"] == "TCA":
        return ""
    return (
        "; or else the release that began the run misread its labels, splits or pixel values, as CHANGELOG.md "
        "describes. check_data.py shows how they are read now"
    )


def _upgrade_identity(identity: dict[str, Any]) -> dict[str, Any]:
    """Return the identity of a run of format 1 in today's form.

    Format 1 does not say which settings the user chose, so any that a resume leaves out keep their stored values.
    Nor does it store its split, which `splits.stored_split` supplies once the data is open, or its script.
    """
    upgraded_settings = settings.upgrade(identity["method"], identity["settings"])
    return {**identity, "settings": upgraded_settings, "chosen": [], "split": None, "script": None}
