"""Groups of copies, of images or of videos, and the connected components in which they are looked for."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from ssl_models.data.stores import Rows


class Group(NamedTuple):
    """A file and its copies. The fields are the keys that --json writes."""

    items: list[str]
    """The file to keep comes first. Each of the others has been compared with that one."""
    keep: str


class Duplicates(NamedTuple):
    """The result of a search for copies."""

    groups: list[Group]
    """The largest group comes first."""
    unread: list[str]
    """The files that may have copies, but could not be compared because they are gone or cannot be read."""


def as_groups(name_lists: Iterable[list[str]]) -> list[Group]:
    """Return a group for each list of two or more names, the largest first. A list begins with the file to keep."""
    groups = [Group(items=names, keep=names[0]) for names in name_lists if len(names) > 1]
    return sorted(groups, key=lambda group: (-len(group.items), group.keep))


def merge_components(labels: Rows, first: Rows, second: Rows) -> Rows:
    """Return each item's component after linking the items `first[i]` and `second[i]` for every i.

    `labels` are the (N,) components so far, numbered below N.
    """
    links = (labels[first], labels[second])
    graph = coo_array((np.ones(len(first), bool), links), shape=(len(labels), len(labels)))
    _, merged_labels = connected_components(graph, directed=False)
    return merged_labels[labels].astype(np.int64)


def component_members(labels: Rows) -> list[Rows]:
    """Return the indices of the items in each component that has more than one."""
    order = np.argsort(labels, kind="stable")
    component_starts = np.flatnonzero(np.diff(labels[order])) + 1
    return [items for items in np.split(order, component_starts) if len(items) > 1]
