"""Small scans, as nibabel and pydicom write them."""

import nibabel
import numpy as np
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset

AFFINE = np.array([[1.0, 0, 0, -20], [0, 1.25, 0, 7], [0, 0, 1.5, 3], [0, 0, 0, 1]])
"""Its axes lead to the right, the front and the head."""


def labelled_scan(seed, shape=(20, 24, 6)):
    """(I, J, K) voxels and their classes: two boxes, each brighter than the last, in noise."""
    random = np.random.default_rng(seed)
    classes = np.zeros(shape, np.uint8)
    for value in (1, 2):
        left, back = random.integers(1, 10, 2)
        classes[left : left + 8, back : back + 9, 1:-1] = value
    return np.float32(100 + 200.0 * classes + random.normal(0, 10, shape)), classes


def write_nifti(file, values, affine=AFFINE, axes="RAS"):
    """The same anatomy, with the file's axes leading as `axes` says."""
    file.parent.mkdir(parents=True, exist_ok=True)
    orientations = nibabel.orientations
    turn = orientations.ornt_transform(orientations.io_orientation(affine), orientations.axcodes2ornt(axes))
    nibabel.save(nibabel.Nifti1Image(values, affine).as_reoriented(turn), file)
    return file


def write_cases(folder, count, first_seed=0):
    for seed in range(first_seed, first_seed + count):
        voxels, classes = labelled_scan(seed)
        write_nifti(folder / f"images/case_{seed}.nii.gz", voxels * (1 + seed))
        write_nifti(folder / f"labels/case_{seed}.nii.gz", classes)
    return folder


def write_series(folder, voxels, modality="MR", suffix=".dcm"):
    """The axial slices of voxels that lie as AFFINE says. The files' names run against their positions."""
    folder.mkdir(parents=True, exist_ok=True)
    columns, rows, count = voxels.shape
    series = uid.generate_uid()
    for index in range(count):
        file = Dataset()
        file.file_meta = FileMetaDataset()
        file.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
        file.SOPClassUID = uid.MRImageStorage
        file.SeriesInstanceUID = series
        file.Modality = modality
        right, front, height, _ = AFFINE @ [columns - 1, rows - 1, index, 1]
        file.ImagePositionPatient = [-right, -front, height]
        file.ImageOrientationPatient = [1, 0, 0, 0, 1, 0]
        file.PixelSpacing = [1.25, 1]
        file.set_pixel_data(np.ascontiguousarray(as_viewed(voxels)[index], np.int16), "MONOCHROME2", 16)
        file.save_as(folder / f"{count - index}{suffix}", enforce_file_format=True)
    return folder


def as_viewed(voxels):
    """(slices, rows, columns), with the patient's front at the top, and the right on the left."""
    return voxels[::-1, ::-1].T
