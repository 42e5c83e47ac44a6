"""A network's outputs for a set of labelled images, with each process taking its share."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from typing import cast

import numpy as np
from torch import nn

from ssl_models.core.distributed import process_count, process_index
from ssl_models.core.preprocessing import Preprocessing
from ssl_models.core.progress import with_progress
from ssl_models.data.loading.loader import Loading, load_batches
from ssl_models.dense.data.dense_images import DenseImages
from ssl_models.dense.data.reader import DenseReader
from ssl_models.dense.data.views import DenseViews
from ssl_models.dense.network import DenseNetwork
from ssl_models.dense.scores.predicted import Predicted
from ssl_models.evaluation.passes import evaluating


def predictions(
    network: DenseNetwork,
    images: DenseImages,
    preprocessing: Preprocessing,
    loading: Loading,
    batch_size: int,
    canvas_size: int,
    sharded: bool = True,
) -> Iterator[Predicted]:
    """Yield the network's predictions for the tasks that the images have labels for.

    An image's padding follows from its own size, so its outputs do not depend on its batch.

    Args:
        network: It is in evaluation mode only while it predicts.
        images: One that cannot be read is noted in `loading.broken`, and left out.
        preprocessing: How the network's inputs are normalised.
        loading: The device, its precision and the number of workers.
        batch_size: Images that this process reads at once.
        canvas_size: Images with a longer side are shrunk to it.
        sharded: Predict only this process's share of the images, and show the progress.
    """
    indices = np.arange(len(images))
    if sharded:
        indices = indices[process_index() :: process_count()]
    index_batches = [indices[start : start + batch_size] for start in range(0, len(indices), batch_size)]
    # A request holds indices and their random keys. Nothing is random here, so the indices serve as both.
    requests = [(batch_indices, batch_indices) for batch_indices in index_batches]
    workers = min(loading.workers, max(len(requests) - 1, 0))
    reader = DenseReader(images, preprocessing.reading, canvas_size, cropping=None)
    views = DenseViews(images.tasks, preprocessing, network.spec.image_size).to(loading.device)
    labelled_tasks = {task.name for task in images.tasks}
    tasks = [name for name in network.tasks if name in labelled_tasks]

    with closing(load_batches(reader, requests, workers, loading.device)) as loaded:
        batches = with_progress(loaded, len(requests), "Batches evaluated") if sharded else loaded
        for batch in batches:
            loading.broken.note(batch.broken)
            members_by_frame = defaultdict(list)
            for member, shape in enumerate(batch.shapes):
                members_by_frame[network.spec.frame(*shape)].append(member)
            for frame, members in members_by_frame.items():
                view = views.whole(batch, members, frame)
                with evaluating(cast(nn.Module, network)), loading.autocast():
                    outputs = network.predict(view.images, tasks)
                yield Predicted(
                    indices=[batch.indices[member] for member in members],
                    shapes=[batch.shapes[member] for member in members],
                    view=view,
                    outputs=outputs,
                )
