"""Volumes become slices in one orientation, with one scale for each volume or for all."""

import itertools
import shutil

import nibabel
import numpy as np
import pytest
from support.rasters import opened
from support.volumes import AFFINE, as_viewed, labelled_scan, write_cases, write_nifti, write_series

from ssl_models.core.errors import UserError
from ssl_models.core.preprocessing import Preprocessing
from ssl_models.core.settings.pixels import PixelsConfig
from ssl_models.data.formats.photos import BrokenImage
from ssl_models.data.formats.rasters import read_raster
from ssl_models.data.pixels.levels import array_of, decode_as
from ssl_models.data.pixels.value_survey import fit_to_data
from ssl_models.data.splits.copies import find_copies
from ssl_models.data.splits.holdout import FOR_DENSE_TASKS, choose_groups
from ssl_models.data.splits.index_files import write_index
from ssl_models.data.volumes.names import file_name_of
from ssl_models.data.volumes.nifti import read_volume, write_like
from ssl_models.data.volumes.opened import open_volume
from ssl_models.data.volumes.series import SeriesStore

ALL_AXES = ["".join(axes) for pairs in itertools.permutations(["LR", "PA", "IS"]) for axes in itertools.product(*pairs)]
VOXELS, CLASSES = labelled_scan(0)


def stacked(images):
    return np.stack([read_raster(images.read(index)).values[..., 0] for index in range(len(images))])


def inputs_of(images, preprocessing):
    return np.stack([array_of(decode_as(images.read(at), preprocessing.reading, 64)[0]) for at in range(len(images))])


def fitted(images, **flags):
    return fit_to_data(Preprocessing(image_size=32), images, PixelsConfig(**flags))


def test_every_order_of_the_axes_gives_the_same_slices_and_gets_its_own_back(tmp_path):
    for axes in ALL_AXES:
        file = write_nifti(tmp_path / "a.nii", VOXELS, axes=axes)
        volume, cut, slices, _ = open_volume(file.read_bytes())
        assert np.array_equal(slices, as_viewed(VOXELS)), axes
        (tmp_path / "b.nii.gz").write_bytes(write_like(cut.as_stored(slices, volume), volume, is_mask=False))
        source, written = nibabel.load(file), nibabel.load(tmp_path / "b.nii.gz")
        assert np.array_equal(written.affine, source.affine), axes
        assert np.array_equal(written.dataobj, source.dataobj), axes


@pytest.mark.parametrize("kind", [nibabel.Nifti1Image, nibabel.Nifti2Image])
def test_a_written_volume_has_both_forms_of_the_geometry_and_none_of_the_text(kind, tmp_path):
    source = kind(np.int16(VOXELS)[..., None], None)
    oblique = nibabel.affines.from_matvec(nibabel.eulerangles.euler2mat(0.2, 0.1) @ np.diag([-1, 1, 1.5]), [4, 5, 6])
    source.set_qform(oblique, code="scanner")
    source.header["descrip"] = "Jane Roe"
    content = write_like(CLASSES, read_volume(source.to_bytes()), is_mask=True)
    (tmp_path / "out.nii.gz").write_bytes(content)
    written = nibabel.load(tmp_path / "out.nii.gz")
    assert (written.shape, written.header["qform_code"], written.header["sform_code"]) == (source.shape, 1, 0)
    np.testing.assert_allclose(written.affine, oblique, atol=1e-5)
    assert b"Roe" not in written.to_bytes()


@pytest.mark.parametrize(
    ("spacings", "shape", "plane", "sliced_shape"),
    [
        ((1.2, 1, 1), (20, 24, 6), "axial", [6, 24, 20]),
        ((5, 1, 1), (20, 24, 6), "sagittal", [20, 6, 24]),
        ((0.5, 3, 0.5), (20, 24, 6), "coronal", [24, 6, 20]),
        ((1, 1, 1), (20, 24), "axial", [1, 24, 20]),
    ],
)
def test_thick_slices_keep_their_plane(spacings, shape, plane, sliced_shape):
    cut = open_volume(nibabel.Nifti1Image(np.zeros(shape, np.uint8), np.diag([*spacings, 1])).to_bytes()).cut
    assert (cut.plane, cut.shape) == (plane, sliced_shape)


def test_a_4d_file_and_one_that_is_cut_short_are_refused_by_name(tmp_path):
    write_nifti(tmp_path / "a/bold.nii.gz", np.stack([VOXELS] * 4, 3))
    with pytest.raises(UserError, match=r"bold\.nii\.gz cannot be used: it is a 4D file .* 4 volumes"):
        opened(tmp_path / "a")
    file = write_nifti(tmp_path / "b/short.nii.gz", VOXELS)
    file.write_bytes(file.read_bytes()[:2000])
    with pytest.raises(UserError, match=r"short\.nii\.gz cannot be used"):
        opened(tmp_path / "b")


def test_a_changed_volume_is_read_anew_and_an_archive_gives_the_same(tmp_path):
    write_nifti(tmp_path / "data/a.nii.gz", VOXELS)
    assert np.array_equal(stacked(opened(tmp_path / "data")), as_viewed(VOXELS))
    write_nifti(tmp_path / "data/a.nii.gz", VOXELS + 1)
    assert np.array_equal(stacked(opened(tmp_path / "data")), as_viewed(VOXELS + 1))
    archive = shutil.make_archive(tmp_path / "packed", "zip", tmp_path / "data")
    assert np.array_equal(stacked(opened(archive)), as_viewed(VOXELS + 1))


@pytest.mark.parametrize(("scan", "label"), [("{}/t1", "{}/seg"), ("volume-{}", "segmentation-{}"), ("a{}", "a{}_x")])
def test_label_volumes_and_previews_are_not_taken_for_scans(scan, label, tmp_path):
    for seed in range(3):
        voxels, classes = labelled_scan(seed)
        write_nifti(tmp_path / f"{scan.format(seed)}.nii.gz", np.where(classes > 0, voxels, 0))
        write_nifti(tmp_path / f"{label.format(seed)}.nii.gz", classes)
    (tmp_path / "preview.png").write_bytes(b"")
    images = opened(tmp_path)
    files = {file_name_of(images.name(index)) for index in range(len(images))}
    assert files == {f"{tmp_path}/{scan.format(seed)}.nii.gz" for seed in range(3)}


@pytest.mark.parametrize("settings", [{}, {"tile_size": 16}])
def test_a_volume_stays_on_one_side_of_the_hold_out(settings, tmp_path):
    images = opened(write_cases(tmp_path, 8), **settings)
    held_out = choose_groups(images, 0.25, FOR_DENSE_TASKS)
    volumes = np.array([file_name_of(images.name(index)) for index in range(len(images))])
    assert len(set(volumes[held_out.indices])) == 2
    assert set(volumes[held_out.indices]).isdisjoint(np.delete(volumes, held_out.indices))


def test_empty_slices_are_copies_only_if_their_volumes_are(tmp_path):
    for name, seed in (("train/a", 0), ("val/b", 1), ("val/c", 0)):
        write_nifti(tmp_path / f"{name}.nii", labelled_scan(seed)[1])
    assert find_copies(opened(tmp_path / "train"), opened(tmp_path / "val")).tolist() == list(range(6, 12))


def test_an_index_has_a_row_for_each_volume_and_reads_back(tmp_path):
    images = opened(write_cases(tmp_path / "data", 3))
    assert write_index(tmp_path / "index.csv", {"": (images, {})}) == 3
    assert np.array_equal(stacked(opened(tmp_path / "index.csv")), stacked(images))


def test_mri_is_scaled_by_volume_and_not_by_slice(tmp_path):
    write_nifti(tmp_path / "a.nii", VOXELS)
    write_nifti(tmp_path / "b.nii", 3 * VOXELS)
    images = opened(tmp_path)
    for preprocessing in (fitted(images), Preprocessing(image_size=32)):  # The second is for embedding.
        first, second = inputs_of(images, preprocessing).astype(float).reshape(2, 6, -1)
        np.testing.assert_allclose(first, second, atol=1)
        assert first[0].max() < first[1].max() / 3  # The first slice holds only noise.
    first, second = inputs_of(images, fitted(images, scale_each_file=False)).reshape(2, -1)
    assert second.mean() > 3 * first.mean()


def test_ct_keeps_one_mapping(tmp_path):
    write_nifti(tmp_path / "a.nii", np.int16(VOXELS - 1100))
    write_nifti(tmp_path / "b.nii", np.int16(4 * VOXELS - 1400))
    images = opened(tmp_path)
    assert not fitted(images).values.scales_each_file
    assert fitted(images, scale_each_file=True).values.scales_each_file


@pytest.mark.parametrize(("modality", "is_scaled"), [("MR", True), ("DX", True), ("CT", False), ("OT", False)])
def test_the_modality_of_dicom_files_decides_their_scaling(modality, is_scaled, tmp_path):
    images = opened(write_series(tmp_path, VOXELS, modality))
    assert fitted(images).values.scales_each_file == is_scaled
    assert not fitted(images, scales_by_modality=False).values.scales_each_file


def test_neighbours_are_the_slices_before_and_after_also_in_a_tile(tmp_path):
    images = opened(write_nifti(tmp_path / "a.nii", VOXELS).parent)
    alone = inputs_of(images, fitted(images))[..., 0]
    preprocessing = Preprocessing.from_json(fitted(images).with_neighbours().to_json())
    expected = np.stack([alone[[0, 0, 1, 2, 3, 4]], alone, alone[[1, 2, 3, 4, 5, 5]]], 3)
    assert np.array_equal(inputs_of(images, preprocessing), expected)
    assert np.array_equal(inputs_of(opened(tmp_path, tile_size=16), preprocessing)[::4], expected[:, :16, :16])


def test_a_series_is_the_volume_that_its_files_show(tmp_path):
    series = SeriesStore(opened(write_series(tmp_path / "series", VOXELS, "CT")))
    from_dicom = open_volume(series.read(0))
    from_nifti = open_volume(write_nifti(tmp_path / "a.nii", VOXELS).read_bytes())
    assert np.array_equal(from_dicom.slices, as_viewed(np.int16(VOXELS)))
    assert from_dicom.cut.difference_from(from_nifti.cut) is None
    np.testing.assert_allclose(nibabel.as_closest_canonical(from_dicom.volume.image).affine, AFFINE)
    assert from_dicom.facts.modality == "CT"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "3.dcm").unlink(), "a slice is missing.* between 6 and 9 mm"),
        (lambda folder: shutil.copy(folder / "6.dcm", folder / "7.dcm"), "several of its files lie at 3 mm"),
        (lambda folder: write_series(folder, VOXELS, suffix="b.dcm"), "2 DICOM series"),
    ],
)
def test_a_series_that_is_no_volume_says_why(damage, message, tmp_path):
    damage(write_series(tmp_path, VOXELS))
    with pytest.raises(BrokenImage, match=message):
        SeriesStore(opened(tmp_path)).read(0)
