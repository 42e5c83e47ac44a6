"""A part of a labelled set, for scores with few labels."""

from pathlib import Path

import numpy as np

from ssl_models.data.identities import places_in_runs
from ssl_models.data.images import Images
from ssl_models.data.path_lists import listed_paths
from ssl_models.data.randomness import Purpose, hash_keys
from ssl_models.errors import UserError


def share_of_each_class(images: Images, percent: float, seed: int) -> Images:
    """At least one image of each class. A smaller share is part of a larger one."""
    order = np.lexsort((hash_keys(Purpose.SUBSET, seed, np.arange(len(images))), images.labels))
    wanted = np.maximum(1, np.round(np.bincount(images.labels) * percent / 100))
    return images.take(np.sort(order[places_in_runs(images.labels[order]) < wanted[images.labels[order]]]))


def listed_in(images: Images, file: Path) -> Images:
    """The images whose paths end as a line of `file` does. SimCLR's subsets list bare file names."""
    wanted = set(listed_paths(file, "--subset"))
    found: dict[str, int] = {}
    for index in range(len(images)):
        parts = images.name(index).split("/")
        for ending in wanted.intersection("/".join(parts[start:]) for start in range(len(parts))):
            if found.setdefault(ending, index) != index:
                raise UserError(f"--subset {file} lists {ending}, and several images have that name. Add its folder.")
    if missing := sorted(wanted - set(found)):
        raise UserError(f"--subset {file} lists {len(missing):,} image(s) that --data lacks, such as {missing[0]}.")
    return images.take(np.unique(list(found.values())))
