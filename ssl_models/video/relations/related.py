"""Groups of related videos, and the two kinds that need no file: by folder and by altered copy."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from ssl_models.data.stores import Rows
from ssl_models.video.features.videos import Videos

_DISTRACTOR_FOLDER = re.compile(r"(background|distractor|negative)s?([ _-]?(data ?set|set|videos|clips|\d+))*")


@dataclass(frozen=True)
class Relations:
    """Which videos are related, by their indices."""

    groups: Sequence[Sequence[int]]
    """Each holds two or more videos, all related to one another. Groups may overlap."""
    are_pairs: bool = False
    """Each group is one training pair, with its anchor first. Otherwise every member is an anchor once an epoch."""
    only_first_is_query: bool = False
    """The second video of a pair is an answer, and no query."""
    negatives: Rows | None = None
    """The videos that training draws negatives from. Unset: any video may serve as one."""
    absent: frozenset[str] = field(default_factory=frozenset)
    """Names that were listed and have no features."""

    def queries(self) -> Rows:
        """Return the videos that have a related one to find, rising."""
        return np.array(sorted(self._groups_by_query), np.int64)

    def related(self, query: int) -> Rows:
        """Return the other videos of all the groups of one of `queries`."""
        return np.setdiff1d(np.concatenate(self._groups_by_query[query]), query)

    def families(self, videos: Videos) -> Rows:
        """Return a number for each video, the same for all that any chain of relations or copies joins."""
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import connected_components

        links = [(group[0], member) for group in self.groups for member in group[1:]]
        starts, ends = np.array([*links, *enumerate(videos.originals)]).T
        graph = coo_array((np.ones(len(starts)), (starts, ends)), shape=(len(videos), len(videos)))
        _, families = connected_components(graph, directed=False)
        return families.astype(np.int64)

    def within(self, is_included: np.ndarray) -> "Relations":
        """Return the relations among some videos only. `is_included` has a boolean for each video."""
        reduced_groups = ([video for video in group if is_included[video]] for group in self.groups)
        negatives = None if self.negatives is None else self.negatives[is_included[self.negatives]]
        return replace(self, groups=[group for group in reduced_groups if len(group) > 1], negatives=negatives)

    @cached_property
    def _groups_by_query(self) -> dict[int, list[Sequence[int]]]:
        groups_by_query = defaultdict(list)
        for group in self.groups:
            queries = group[:1] if self.only_first_is_query else group
            for query in queries:
                groups_by_query[query].append(group)
        return groups_by_query


def group_by_label(labels: Iterable[tuple[int, object]]) -> list[list[int]]:
    """Return the sorted groups of two or more videos that share a label, given (video, label) pairs."""
    members = defaultdict(set)
    for video, label in labels:
        members[label].add(int(video))
    return sorted(sorted(group) for group in members.values() if len(group) > 1)


def by_folders(videos: Videos) -> Relations:
    """Relate the videos of each folder. Those at the top, or below a folder such as background/, relate to none."""
    folders = [(index, videos.ids[index].rpartition("/")[0]) for index in videos.without_copies()]
    folder_names = {name for _, folder in folders for name in folder.casefold().split("/")}
    distractor_names = set(filter(_DISTRACTOR_FOLDER.fullmatch, folder_names))
    labels = (
        (index, folder)
        for index, folder in folders
        if folder and distractor_names.isdisjoint(folder.casefold().split("/"))
    )
    return Relations(group_by_label(labels))


def by_copies(videos: Videos) -> Relations:
    """Relate each video to the altered copies that extraction made of it."""
    return Relations(group_by_label(enumerate(videos.originals.tolist())))
