"""Groups of copies, of images or of videos."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from ssl_models.data.images import Rows
from ssl_models.evaluation.page import Html, element

MOST_GROUPS_SHOWN = 200
MOST_ITEMS_SHOWN = 12


class Group(NamedTuple):
    items: list[str]
    """The one to keep comes first. Each of the others has been compared with that one."""
    keep: str


class Duplicates(NamedTuple):
    groups: list[Group]
    """The largest first."""
    unread: list[str]
    """Those that may have copies, and could not be compared because they are gone or cannot be read."""


def as_groups(lists: Iterable[list[str]]) -> list[Group]:
    """Each list begins with the item to keep. Those without a copy are left out, and the largest comes first."""
    groups = [Group(items, items[0]) for items in lists if len(items) > 1]
    return sorted(groups, key=lambda group: (-len(group.items), group.keep))


def joined(labels: Rows, first: Rows, second: Rows) -> Rows:
    """Each item's label, once those of each pair of `first` and `second` are one."""
    graph = coo_array((np.ones(len(first), bool), (labels[first], labels[second])), shape=(len(labels),) * 2)
    return connected_components(graph, directed=False)[1][labels].astype(np.int64)


def members(labels: Rows) -> list[Rows]:
    """Of each label that several items have."""
    order = np.argsort(labels, kind="stable")
    return [items for items in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1) if len(items) > 1]


def group_heading(number: int, group: Group) -> Html:
    hidden = f" The first {MOST_ITEMS_SHOWN} are shown." if len(group.items) > MOST_ITEMS_SHOWN else ""
    return Html(
        element("h2", f"Group {number}: {len(group.items):,} files") + element("p", f"Keep {group.keep}.{hidden}")
    )
