"""A checkpoint's `state.json` and a finished run's `summary.json`."""

from typing import Any

from ssl_models.migrations import settings

_EMPTY_TALLY = {"names": [], "sums": [0.0], "terms": [0.0], "counts": [0, 0, 0]}


def upgrade_state(state: dict[str, Any]) -> dict[str, Any]:
    if state["format_version"] > 1:
        return state
    updater = {"epoch_tally": _EMPTY_TALLY, **state["updater"]}
    return {**state, "identity": _upgrade_identity(state["identity"]), "updater": updater}


def upgrade_summary(summary: dict[str, Any]) -> dict[str, Any]:
    if summary["format_version"] > 1:
        return summary
    return {**summary, "identity": _upgrade_identity(summary["identity"])}


def _upgrade_identity(identity: dict[str, Any]) -> dict[str, Any]:
    """Format 1 does not say which settings the user chose, so any that a resume leaves out keep their stored values."""
    return {**identity, "settings": settings.upgrade(identity["method"], identity["settings"]), "chosen": []}
