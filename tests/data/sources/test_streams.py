"""Streams that go on at their place, data behind URLs, and workers that are spawned."""

import json
import multiprocessing
import shutil
from itertools import islice

import datasets
import numpy as np
import pytest
import torch
from support.files import encoded, picture, write_images
from support.rasters import grey, write_tiff
from support.shards import serving, write_shards

from ssl_models.core.errors import UserError
from ssl_models.core.lent import lending
from ssl_models.core.settings.data import DataConfig
from ssl_models.data.images import plain_images
from ssl_models.data.loading import loader
from ssl_models.data.loading.batches import BatchPacker
from ssl_models.data.loading.readers import BatchReader
from ssl_models.data.loading.sampler import StepSampler
from ssl_models.data.loading.stream_batches import StreamBatches
from ssl_models.data.sources import stream_order
from ssl_models.data.sources.opening import open_train_and_evaluation, open_training_stream
from ssl_models.data.stores import JoinedStore

CONTENTS = [encoded(picture(seed, 8, 8)) for seed in range(45)]
SIZES = (17, 3, 14, 11)
CPU = torch.device("cpu")
KINDS = pytest.mark.parametrize("kind", ["parquet", "tar"])


@pytest.fixture(autouse=True)
def small_blocks_and_no_proxy(monkeypatch):
    monkeypatch.setattr(stream_order, "BLOCK_ROWS", 6)
    monkeypatch.setattr(datasets.config, "SLEEP_TIME_ON_THREADS_SHUTDOWN", 0)  # It waits 5 s after each pass.
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def stream_at(location):
    return open_training_stream(DataConfig(data=str(location), streaming=True)).train


def images_at(location, **settings):
    return open_train_and_evaluation(DataConfig(data=str(location), **settings)).train


@KINDS
@pytest.mark.parametrize("lanes", [1, 2, 5])
def test_a_lane_goes_on_from_any_place_and_a_pass_has_each_image_once(tmp_path, kind, lanes):
    stream = stream_at(write_shards(tmp_path, CONTENTS, SIZES, kind))
    start = stream_order.start_of_pass(0)
    one_pass = [content for lane in range(lanes) for _, content, _ in stream.one_pass([0], lane, lanes, start)]
    assert sorted(one_pass) == sorted(CONTENTS)
    assert one_pass != CONTENTS

    unbroken = list(islice(stream.files([0], 0, lanes, start), 70))
    for taken in range(1, 60, 3):
        place = json.loads(json.dumps(unbroken[taken - 1][2]))
        resumed = islice(stream.files([0], 0, lanes, place), 10)
        assert [content for _, content, _ in resumed] == [content for _, content, _ in unbroken[taken : taken + 10]]


def take(stream, record, steps, workers):
    """Return the pixels and keys of these steps' batches, and the object that gave them."""
    batches = StreamBatches(stream)
    batches.restore(record)
    order = StepSampler(samples=0, batch_size=4, seed=0, steps=range(steps.start, 99))
    source = batches.batches(BatchPacker(8), order, workers, CPU)
    taken = [(batch.pixels[: 4 * 192].tolist(), batch.keys.tolist()) for batch in islice(source, len(steps))]
    source.close()
    return taken, batches


@pytest.mark.parametrize("alone", [False, True], ids=["after a save", "after a rescue"])
def test_resumed_lanes_keep_their_turns_with_any_number_of_workers(tmp_path, alone):
    stream = stream_at(write_shards(tmp_path, CONTENTS, SIZES, "parquet"))
    unbroken, _ = take(stream, None, range(16), workers=3)
    before, stopped = take(stream, None, range(7), workers=3)
    after, _ = take(stream, json.loads(json.dumps(stopped.record(alone))), range(7, 16), workers=0)
    assert before + after == unbroken


@KINDS
@pytest.mark.parametrize("form", ["file://{folder}", "file://{folder}/*.{kind}", "{url}/{{0..3}}.{kind}"])
def test_a_url_gives_what_the_files_do(tmp_path, kind, form):
    folder = write_shards(tmp_path / "shards", CONTENTS, SIZES, kind)
    with serving(folder) as url:
        location = form.format(folder=folder, url=url, kind=kind)
        copied = images_at(location)
        streamed = stream_at(location).sample(99)
    assert [copied.read(index) for index in range(len(copied))] == CONTENTS
    assert copied.labels.tolist() == [row % 2 for row in range(45)]
    assert sorted(map(streamed.read, range(len(streamed)))) == sorted(CONTENTS)


@pytest.mark.parametrize(
    ("location", "words"),
    [
        ("http://ann:secret@127.0.0.1/0.tar", "with a password"),
        ("http://127.0.0.1/0.tar?X-Amz-Signature=secret", "or a signature"),
        ("nowhere://bucket/data", "Protocol not known"),
        ("file://{folder}", "no Parquet files or WebDataset tars"),
    ],
)
def test_a_url_that_cannot_be_used_is_refused_without_its_secret(tmp_path, location, words):
    with pytest.raises(UserError, match=words) as refusal:
        images_at(location.format(folder=write_images(tmp_path / "photos", 2)))
    assert "secret" not in str(refusal.value).replace(str(tmp_path), "")


@pytest.mark.slow
def test_spawned_workers_read_every_kind_of_source(tmp_path, monkeypatch):
    """That is how workers start on a Mac: all that they use is pickled."""
    folder = write_images(tmp_path / "folder", 4)
    (tmp_path / "list.txt").write_text("\n".join(map(str, folder.rglob("*.jpg"))))
    archives = [shutil.make_archive(tmp_path / kind, kind, folder) for kind in ("zip", "tar", "gztar")]
    tables = [write_shards(tmp_path / f"{kind}s", CONTENTS, SIZES, kind) for kind in ("parquet", "tar")]
    in_memory = datasets.Dataset.from_dict({"image": CONTENTS[:4]})
    in_memory.save_to_disk(tmp_path / "saved")
    write_tiff(tmp_path / "scenes" / "0.tif", grey(0, 64, 64))

    sources = [
        *map(images_at, [folder, tmp_path / "list.txt", *archives, *tables, tmp_path / "saved", "builtin:digits"])
    ]
    sources += [images_at(tmp_path / "scenes", tile_size=32), sources[0].in_memory(1)]
    with lending(in_memory, "dataset:data") as name:
        sources.append(images_at(name))
    firsts = [source.take(np.arange(2)) for source in sources]
    images = plain_images(JoinedStore(firsts), np.arange(2 * len(firsts)))
    requests = [(images.rows, images.rows)]
    streams = list(map(stream_at, tables))

    def read(workers):
        (batch,) = loader.load_batches(BatchReader(images, None, 64, replace=False), requests, workers, CPU)
        assert len(batch) == len(images)
        return batch.canvas()[..., :8, :8].tolist(), [take(x, None, range(2), workers)[0] for x in streams]

    monkeypatch.setattr(stream_order, "BLOCK_ROWS", 2000)  # A spawned worker imports the module anew.
    unspawned = read(workers=0)
    monkeypatch.setattr(loader, "PROCESSES", multiprocessing.get_context("spawn"))
    assert read(workers=1) == unspawned
