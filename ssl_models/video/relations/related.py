"""Which videos are related."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ssl_models.data.images import Rows
from ssl_models.video.features.videos import Videos

_UNRELATED = re.compile(r"(background|distractor|negative)s?([ _-]?(data ?set|set|videos|clips|\d+))*")


@dataclass(frozen=True)
class Relations:
    groups: Sequence[Sequence[int]]
    """Each holds two or more videos, all related to one another. Groups may overlap."""
    are_pairs: bool = False
    """Each group is one training pair, with its anchor first. Otherwise every member is an anchor once an epoch."""
    first_asks: bool = False
    """Only the first of a pair is a query."""
    negatives: Rows | None = None
    """Unset: any video may serve as one."""
    absent: frozenset[str] = field(default_factory=frozenset)
    """Names that were listed and have no features."""

    @cached_property
    def _groups_of(self) -> dict[int, list[Sequence[int]]]:
        found = defaultdict(list)
        for group in self.groups:
            for member in group[:1] if self.first_asks else group:
                found[member].append(group)
        return found

    def queries(self) -> Rows:
        return np.array(sorted(self._groups_of), np.int64)

    def related(self, query: int) -> Rows:
        return np.setdiff1d(np.concatenate(self._groups_of[query]), query)

    def families(self, videos: Videos) -> Rows:
        """A number for each video, the same for all that any chain of relations or copies joins."""
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import connected_components

        links = [(group[0], member) for group in self.groups for member in group[1:]]
        starts, ends = np.array([*links, *enumerate(videos.originals)]).T
        graph = coo_array((np.ones(len(starts)), (starts, ends)), shape=(len(videos), len(videos)))
        return connected_components(graph, directed=False)[1].astype(np.int64)

    def within(self, kept: np.ndarray) -> "Relations":
        """`kept` has a boolean for each video."""
        groups = [own for group in self.groups if len(own := [x for x in group if kept[x]]) > 1]
        negatives = None if self.negatives is None else self.negatives[kept[self.negatives]]
        return Relations(groups, self.are_pairs, self.first_asks, negatives, self.absent)


def grouped(labels: Iterable[tuple[int, object]]) -> list[list[int]]:
    """The videos that share a label, where there are two or more."""
    members = defaultdict(set)
    for video, label in labels:
        members[label].add(int(video))
    return sorted(sorted(group) for group in members.values() if len(group) > 1)


def by_folders(videos: Videos) -> Relations:
    """Videos at the top, or below a folder such as background/, are related to none."""
    folders = [(index, videos.ids[index].rpartition("/")[0]) for index in videos.without_copies()]
    names = {name for _, folder in folders for name in folder.casefold().split("/")}
    unrelated = set(filter(_UNRELATED.fullmatch, names))
    return Relations(grouped(x for x in folders if x[1] and unrelated.isdisjoint(x[1].casefold().split("/"))))


def by_copies(videos: Videos) -> Relations:
    return Relations(grouped(enumerate(videos.originals.tolist())))
