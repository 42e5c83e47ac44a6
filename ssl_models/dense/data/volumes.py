"""Volumes with volumes of labels, as slices with slices of labels."""

import numpy as np

from ssl_models.core.errors import UserError
from ssl_models.data.images import MISSING, Images
from ssl_models.data.volumes.names import are_volumes
from ssl_models.data.volumes.slicing import LabelSliceStore, SliceStore, sliced
from ssl_models.dense.data.dense_images import DenseImages, LabelFiles
from ssl_models.dense.labels.index import number_present


def sliced_with_labels(images: DenseImages) -> DenseImages:
    """Return the slices of volumes, with their labels cut alike. Other images stay as they are."""
    _refuse_mixed(images)
    if not are_volumes(images):
        return images
    slices = sliced(Images(images.store, images.rows, images.labels, [], groups=images.groups))
    assert isinstance(slices.store, SliceStore)
    maps = {task: _label_slices(labels, images, slices.store) for task, labels in images.maps.items()}
    return DenseImages(slices.store, slices.rows, slices.labels, [], maps, groups=slices.groups)


def _refuse_mixed(images: DenseImages) -> None:
    for labels in images.maps.values():
        if len(labels.files) and are_volumes(labels.files) != are_volumes(images):
            raise UserError(
                f"Of {images.name(0)} and the labels such as {labels.files.name(0)}, only one is a volume. Give a "
                "volume its labels as a NIfTI file on the same grid."
            )


def _label_slices(labels: LabelFiles, volumes: Images, image_slices: SliceStore) -> LabelFiles:
    """Return the label of each slice. A label volume must have its image's voxels, in any order of the axes."""
    labelled = labels.labelled_images()
    store = LabelSliceStore(labels.files.take(labels.file_indices[labelled]))
    for volume, label in zip(labelled.tolist(), store.cached, strict=True):
        difference = label.cut.difference_from(image_slices.cached[volume].cut)
        if difference:
            raise UserError(
                f"The label {labels.name(volume)} is on another grid than its image {volumes.name(volume)}: "
                f"{difference}. Resample it onto the image's grid, as nibabel.processing.resample_from_to does with "
                "order=0. If only its affine was lost, save it with the image's."
            )
    has_label = np.repeat(labels.file_indices != MISSING, image_slices.counts)
    return LabelFiles.at(store, number_present(has_label))
