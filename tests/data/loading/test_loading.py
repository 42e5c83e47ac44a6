"""The sampler, the readers and the workers."""

import multiprocessing
import sys

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.files import write_images

from ssl_models.core.randomness import hash_keys, permutation, uniform
from ssl_models.core.settings.data import DataConfig
from ssl_models.data.images import Images
from ssl_models.data.loading.loader import load_batches
from ssl_models.data.loading.readers import BatchReader
from ssl_models.data.loading.sampler import StepSampler
from ssl_models.data.sources.folders import FileStore
from ssl_models.data.sources.opening import open_source

CPU = torch.device("cpu")


@given(st.integers(1, 3), st.integers(1, 3), st.integers(1, 3), st.integers(0, 30), st.integers(0, 9))
def test_any_processes_starting_at_any_step_see_the_same_batches(processes, parts, each, spare, first):
    sizes = {"batch_size": processes * parts * each, "samples": processes * parts * each + spare, "seed": 3}
    alone = list(StepSampler(**sizes, steps=range(12), accumulation_steps=parts))[first * parts :]
    shared = {"steps": range(first, 12), "accumulation_steps": parts, "processes": processes}
    ranks = [list(StepSampler(**sizes, **shared, rank=rank)) for rank in range(processes)]
    np.testing.assert_equal(np.concatenate(ranks, axis=2), np.array(alone))


def test_an_epoch_holds_no_sample_twice_and_drops_its_short_batch():
    batches = list(StepSampler(samples=33, batch_size=16, seed=0, steps=range(4)))
    first, second = (np.concatenate(batches[start : start + 2], axis=1) for start in (0, 2))
    assert len(set(first[0])) == len(set(second[0])) == 32
    assert not np.array_equal(first[0], second[0])
    assert not set(first[1]) & set(second[1])


def test_the_random_numbers_are_those_that_checkpoints_rely_on():
    assert permutation(8, 1, 2).tolist() == [7, 5, 6, 1, 4, 3, 0, 2]
    assert (uniform(torch.from_numpy(hash_keys(2, 0, 0, 5)), 0, 3)[0] * 2**24).tolist() == [9747700, 15947301, 3180220]


def test_a_broken_file_is_replaced_alike_by_any_worker_or_left_out(tmp_path):
    (write_images(tmp_path, 8, classes=()) / "003.jpg").write_bytes(b"")
    images, requests = open_source(str(tmp_path), DataConfig()).splits[""](), [(np.arange(8), hash_keys(np.arange(8)))]
    own, workers = (next(load_batches(BatchReader(images, None, 64, True), requests, count, CPU)) for count in (0, 2))
    assert own.indices == workers.indices
    assert torch.equal(own.pixels, workers.pixels)
    assert (len(own), 3 in own.indices, own.broken) == (8, False, {str(tmp_path / "003.jpg"): "it is empty"})
    assert BatchReader(images, None, 64, replace=False)[requests[0]].indices == [0, 1, 2, 4, 5, 6, 7]


class NamingStore(FileStore):
    """Looks up each path as a real read would, and then gives the same small file."""

    def read(self, row):
        self.name(row)
        return b"P5 1 1 255 \0"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only forked workers share memory")
def test_a_workers_private_memory_stays_flat_over_a_million_paths(tmp_path):
    count = 1_000_000
    store = NamingStore(
        tmp_path, [f"class_{index % 1000:04}/a_long_file_name_{index:08}.jpg" for index in range(count)]
    )
    images = Images(store, np.arange(count), np.zeros(count, np.int64), ["class"])
    # A Python string is under 100 bytes, so every 40th row reaches every page that a list of them would fill.
    requests = [(part, part) for part in np.split(np.arange(0, count, 40), 100)]
    private, before = [], set(multiprocessing.active_children())
    for number, _ in enumerate(load_batches(BatchReader(images, None, 8, True), requests, 2, CPU)):
        if number in (8, 92):
            workers = set(multiprocessing.active_children()) - before
            private.append(max(psutil.Process(worker.pid).memory_full_info().uss for worker in workers))
    assert private[1] - private[0] < 8e6
