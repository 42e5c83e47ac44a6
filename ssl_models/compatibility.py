"""Continuing work that began under other rules.

The first release ignored some labels and splits, and had other defaults for trained weights. A run goes on only with
the data and settings that it began with. So each later rule asks `correction`, and a command that then finds other data
or settings than its folder knows starts again without those rules.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from ssl_models.errors import UserError

log = logging.getLogger(__name__)

R = TypeVar("R")


class OtherData(UserError):
    """A folder's work began with other data than is given now. All processes raise it."""


@dataclass
class _Reading:
    is_corrected: bool = False
    is_as_before: bool = False
    is_confirmed: bool = False


_readings = [_Reading()]


def correction(applies: object) -> bool:
    """Whether to follow a rule that the first release lacked, and that `applies` to this data."""
    _readings[-1].is_corrected |= bool(applies)
    return bool(applies) and not _readings[-1].is_as_before


def confirm_same_data() -> None:
    reading = _readings[-1]
    if reading.is_as_before and not reading.is_confirmed:
        log.warning(
            "This continues as it began, when ssl_models treated its data or weights in another way. A new "
            "--output-dir would follow today's rules, and check_data.py shows the labels and splits that those give."
        )
    reading.is_confirmed = True


def with_either_reading(job: Callable[[], R]) -> R:
    _readings.append(reading := _Reading())
    try:
        return job()
    except OtherData as error:
        if not reading.is_corrected:
            raise
        log.info("The work began with other data, weights or settings, so the rules of the first release are tried.")
        reading.is_as_before, reading.is_confirmed = True, False
        try:
            return job()
        except UserError as second:
            raise (second if reading.is_confirmed else error) from None
    finally:
        _readings.pop()
