"""What a user has said about the classes of some masks, as a task's options or as the dense probe's flags."""

from dataclasses import dataclass

from ssl_models.dense.classes.legend import Legend


@dataclass(frozen=True, kw_only=True)
class Remedies:
    """The words with which messages tell a user what to change. Training and the probe have different flags."""

    table_flag: str
    """What stands before the name of a table, such as "--class-table "."""
    for_unlisted_zero: str
    """How to say that a 0 which the table lacks is a background, and how to say that it is unlabelled."""
    for_mixed_values: str
    """What else to do about masks that look as if they were resized smoothly."""


@dataclass(frozen=True, kw_only=True)
class Declared:
    """The user's settings for the classes. A field is None where they gave none."""

    remedies: Remedies
    table: str | None = None
    """A file, the name of a built-in table, NO_TABLE or FROM_LABELS."""
    count: int | None = None
    """The number of classes."""
    first: int | None = None
    """The stored value of the first class."""
    ignore: float | None = None
    """The stored value of unlabelled pixels. Unless `ignore_is_given`, it is only the default."""
    ignore_is_given: bool = False

    def explicitly_ignores(self, value: int) -> bool:
        """Return whether the user has named `value` as the one to ignore."""
        return self.ignore_is_given and self.ignore == value

    def ignored_with(self, legend: Legend) -> float | None:
        """Return the value to ignore in masks with this legend. The usual 255 is not ignored where it is a class."""
        return None if self.ignore in legend.values.tolist() else self.ignore
