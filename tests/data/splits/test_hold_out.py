"""No group lies on both sides of a hold-out, no copy is scored, and a run keeps the division that it began with."""

import io
import logging
import shutil

import datasets
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian, generate_uid
from support.files import encoded, picture, write_images

from ssl_models.core.errors import UserError
from ssl_models.core.settings.pretraining import MonitorConfig, PretrainingDataConfig
from ssl_models.data.index import Index, texts
from ssl_models.data.loading.training_data import training_data
from ssl_models.data.sources.layout import splits_of
from ssl_models.data.sources.stream_order import start_of_pass
from ssl_models.data.splits.division import divide
from ssl_models.data.splits.holdout import FOR_CLASSES, FOR_DENSE_TASKS, FOR_PRETRAINING, choose_groups
from ssl_models.data.splits.pretraining import open_and_divide
from ssl_models.data.stores import MemoryStore


def opened(location, earlier=None, **settings):
    config = PretrainingDataConfig(data=str(location), **settings)
    return training_data(open_and_divide(config, MonitorConfig(), None, earlier), config, value_map=None)


def names(images):
    return [images.name(index) for index in range(len(images))]


def in_memory(paths, **columns):
    """Every file holds its own path, so none is a copy."""
    store = MemoryStore(paths, lambda row: paths[row].encode())
    columns = {name: texts(cells) for name, cells in columns.items()}
    return splits_of(Index(location="", store=store, rows=np.arange(len(paths)), paths=texts(paths), **columns))[""]()


@given(
    sizes=st.lists(st.integers(1, 40), min_size=1, max_size=30),
    classes=st.integers(1, 4),
    share=st.sampled_from([None, 0.1, 0.5]),
    needs=st.sampled_from([FOR_PRETRAINING, FOR_CLASSES, FOR_DENSE_TASKS]),
    by_column=st.booleans(),
)
def test_no_group_is_on_both_sides(sizes, classes, share, needs, by_column):
    samples = [(f"c{group % classes}", f"p{group}", at) for group, size in enumerate(sizes) for at in range(size)]
    labels, groups, _ = zip(*samples, strict=True)
    if by_column:
        images = in_memory([f"{group}-{at}.png" for _, group, at in samples], labels=labels, groups=groups)
    else:
        images = in_memory([f"{label}/{group}/{at}.png" for label, group, at in samples], labels=labels)
    division = divide(images, None, lambda train: choose_groups(train, share, needs))
    if division.evaluation is None:
        assert len(division.train) == len(samples)
        return
    trained, held = (set(part.rows.tolist()) for part in (division.train, division.evaluation))
    assert sorted([*trained, *held]) == list(range(len(samples)))
    assert needs.min_images <= len(held) <= len(samples) / 2 + 1
    assert {labels[row] for row in trained} == set(labels)
    if by_column or len(sizes) > classes:  # With one folder in each class, the folders say nothing of groups.
        assert {groups[row] for row in trained}.isdisjoint(groups[row] for row in held)


@pytest.mark.parametrize(
    ("path", "wanted"),
    [
        ("{label}/patient{group}/{at}.png", "20 whole folders"),
        ("{label}/scans/patient{group}/day{at}/1.png", "20 whole folders"),
        ("{label}/images/{group}_{at}.png", "single images"),
        ("{label}/{label}/{group}_{at}.png", "single images"),
    ],
)
def test_the_folder_below_the_class_is_the_group_and_the_classes_keep_their_shares(path, wanted):
    paths = [path.format(label="aaab"[group % 4], group=group, at=at) for group in range(120) for at in range(5)]
    images = in_memory(paths)
    chosen = choose_groups(images, None, FOR_CLASSES)
    assert chosen.description.startswith(wanted)
    assert np.bincount(images.labels[chosen.indices]).tolist() == [75, 25]


def write_slice(file, number, **tags):
    scan = Dataset()
    scan.file_meta = FileMetaDataset()
    scan.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    scan.SOPClassUID, scan.SOPInstanceUID = CTImageStorage, generate_uid()
    scan.update(tags)
    scan.set_pixel_data(np.full((8, 8), number, np.uint16), "MONOCHROME2", 16)
    file.parent.mkdir(parents=True, exist_ok=True)
    scan.save_as(file, enforce_file_format=True)


@pytest.mark.parametrize(("is_anonymous", "kind"), [(False, "DICOM patients"), (True, "DICOM studies")])
def test_dicom_files_in_one_folder_are_held_out_by_patient(tmp_path, caplog, is_anonymous, kind):
    for number in range(60):
        patient = "Anonymous" if is_anonymous else f"P{number % 6}"
        study = number % 6 if is_anonymous else number % 12
        write_slice(tmp_path / f"{number}.dcm", number, PatientID=patient, StudyInstanceUID=f"1.2.{study}")
    with caplog.at_level(logging.INFO):
        data = opened(tmp_path, holdout_share=0.34)
    trained, held = ({int(name.split("/")[-1][:-4]) % 6 for name in names(x)} for x in (data.train, data.evaluation))
    assert (len(trained), len(held), len(trained | held)) == (4, 2, 6)
    assert f"20 held out for evaluation: 2 whole {kind}" in caplog.text


@pytest.mark.parametrize("streaming", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_tables_group_column_holds_also_in_a_stream(tmp_path, streaming):
    files = [encoded(picture(number, 8, 8)) for number in range(90)]
    table = datasets.Dataset.from_dict({"image": files, "patient_id": [number % 9 for number in range(90)]})
    table.to_parquet(tmp_path / "scans.parquet")
    config = PretrainingDataConfig(data=str(tmp_path), holdout_share=0.4, streaming=streaming)
    data = open_and_divide(config, MonitorConfig(knn_bank_size=60))
    if streaming:
        trained = [content for _, content, _ in data.stream.one_pass([0], 0, 1, start_of_pass(0))]
    else:
        trained = map(data.train.read, range(len(data.train)))
    held = {files.index(data.evaluation.read(index)) % 9 for index in range(len(data.evaluation))}
    assert sorted([*{files.index(content) % 9 for content in trained}, *held]) == list(range(9))


def test_one_group_for_each_class_leaves_nothing_to_score_on():
    labels = [*"a" * 60, *"b" * 60]
    images = in_memory([f"{at}.png" for at in range(120)], labels=labels, groups=labels)
    division = divide(images, None, lambda train: choose_groups(train, None, FOR_CLASSES))
    assert division.evaluation is None
    assert "its 2 whole groups are too few or too large" in division.remedy


def test_copies_of_training_files_are_not_scored(tmp_path):
    write_images(tmp_path / "train", 6)
    write_images(tmp_path / "val", 2, first_seed=50)
    shutil.copy(tmp_path / "train/cat/000.jpg", tmp_path / "val/cat/copy.jpg")
    data = opened(tmp_path)
    assert (data.division.copies, len(data.evaluation)) == (1, 2)
    assert not any("copy" in name for name in names(data.evaluation))
    assert opened(tmp_path / "train", eval_data=str(tmp_path / "train")).evaluation is None


def test_a_run_keeps_its_division_whatever_the_rule_would_choose_now(images):
    def identity(held_out):
        record = {"samples": [64, 0], "held_out": held_out, "copies": "", "description": "some"}
        return {"split": record, "data": {}, "settings": {}}

    assert (
        opened(images, identity("3 7-9")).evaluation.rows.tolist() == opened(images).train.rows[[3, 7, 8, 9]].tolist()
    )
    with pytest.raises(UserError, match="a part of the group cat"):
        opened(images, identity("3 7-9"), name_pattern="(?P<group>cat|dog)")


def test_an_edit_that_keeps_a_files_size_changes_the_fingerprint(tmp_path):
    for number in range(200):
        picture(number, 8, 8).save(tmp_path / f"{number:03}.bmp")
    before = opened(tmp_path).fingerprints()
    picture(999, 8, 8).save(edited := io.BytesIO(), "BMP")
    (tmp_path / "001.bmp").write_bytes(edited.getvalue())
    assert opened(tmp_path).fingerprints() != before
