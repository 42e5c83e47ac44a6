"""A row of embeddings follows from its file as it is now, the weights and the flags, and no finished one is lost."""

import json
import os
import shutil
import signal
import tempfile
from pathlib import Path

import datasets
import numpy as np
import pytest
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import save_file
from support import recorded_jobs
from support.files import encoded, picture, read_embeddings
from support.processes import Forked
from support.rasters import grey, with_noise, write_rasters, write_tiff
from torch.testing import assert_close

import ssl_models
from ssl_models.evaluation.duplicates.grouping import open_embeddings
from ssl_models.evaluation.embedder import Embedder

FORMS = {
    "photo": lambda seed: np.asarray(picture(seed)),
    "dim": lambda seed: grey(seed) * np.uint16(4),
    "bright": lambda seed: grey(seed) * np.uint16(250),
    "decibels": lambda seed: grey(seed) / np.float32(10) - 30,
    "deep colours": lambda seed: np.asarray(picture(seed)) * np.uint16(16),
    "bands with noise": lambda seed: with_noise(grey(seed), 6, seed % 6, seed),
    "bands without noise": lambda seed: np.dstack([grey(seed + band) * np.uint16(9) for band in range(6)]),
}


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """RGB weights whose authors crop the centre."""
    torch.manual_seed(0)
    network = timm.create_model("test_resnet")
    network.pretrained_cfg |= {"input_size": (3, 32, 32), "crop_pct": 0.8}
    folder = tmp_path_factory.mktemp("published")
    timm.models.save_for_hf(network, folder, safe_serialization=True)
    return folder


def embed(weights, data, **flags):
    return ssl_models.embed(weights, data, num_workers=0, **flags)[1]


def write_bitmaps(folder, count):
    """All have one size in bytes."""
    folder.mkdir(parents=True)
    for seed in range(count):
        picture(seed).save(folder / f"{seed:03}.bmp")
    return folder


@pytest.fixture
def batch_sizes(monkeypatch):
    """The size of each batch that the network embeds."""
    sizes = []
    features = Embedder.features

    def counted(embedder, batch):
        sizes.append(len(batch))
        return features(embedder, batch)

    monkeypatch.setattr(Embedder, "features", counted)
    return sizes


@pytest.mark.parametrize("flags", [{}, pytest.param({"bands": (1,)}, marks=pytest.mark.slow)])
@settings(max_examples=12)
@given(st.sampled_from(list(FORMS)), st.sampled_from(list(FORMS)), st.integers(0, 99))
def test_an_embedding_does_not_depend_on_the_other_files(published, flags, form, others, seed):
    with tempfile.TemporaryDirectory() as folder:
        write_tiff(Path(folder, "a.tif"), FORMS[form](seed))
        alone = embed(published, folder, **flags)
        for other in range(1, 4):
            write_tiff(Path(folder, f"b{other}.tif"), FORMS[others](seed + other))
        assert_close(embed(published, folder, **flags)[:1], alone)


def test_one_value_range_keeps_a_brighter_file_brighter(published, tmp_path):
    for factor in (4, 16):
        write_tiff(tmp_path / f"{factor:02}.tif", grey(0) * np.uint16(factor))
    assert_close(*embed(published, tmp_path))
    dim, bright = embed(published, tmp_path, value_range=(0, 4095))
    assert (dim - bright).norm() > 0.1 * bright.norm()


def test_the_sides_of_a_wide_image_count_unless_the_centre_is_asked_for(published, tmp_path):
    data = tmp_path / "frames"
    data.mkdir()
    for seed in range(2):
        frame = picture(9, 64, 32)
        frame.paste(picture(seed, 12, 32))
        frame.save(data / f"{seed}.png")
    whole = embed(published, data)
    assert (whole[0] - whole[1]).norm() > 0.01 * whole[0].norm()
    centre = embed(published, data, crop="centre", output_dir=tmp_path / "out")
    assert_close(*centre)

    network = ssl_models.load(published)
    for crop, rows in (("whole", whole), ("centre", centre)):
        assert_close(network(network.preprocess(data / "0.png", crop)[None]), rows[:1])

    assert_close(embed(published, data, output_dir=tmp_path / "out"), centre)
    assert json.loads((tmp_path / "out/index.json").read_text())["crop"] == "centre"
    with pytest.raises(ssl_models.UserError, match="other images, weights or settings"):
        embed(published, data, crop="whole", output_dir=tmp_path / "out")


def test_only_changed_files_are_embedded_again_even_if_their_size_and_time_stay(published, tmp_path, batch_sizes):
    data = write_bitmaps(tmp_path / "data", 100)
    flags = {"output_dir": tmp_path / "out", "shard_size": 60}
    embed(published, data, **flags)
    for number in (1, 2, 70):
        file = data / f"{number:03}.bmp"
        before = file.stat()
        picture(1000 + number).save(file)
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    (data / "005.bmp").write_bytes(b"damaged")
    batch_sizes.clear()
    again = embed(published, data, **flags)
    assert sum(batch_sizes) == 3
    assert_close(again, embed(published, data))
    assert json.loads((tmp_path / "out/index.json").read_text())["unreadable"] == [str(data / "005.bmp")]


def test_moved_images_keep_their_rows_and_others_of_the_same_names_are_refused(published, tmp_path, batch_sizes):
    rows = embed(published, write_bitmaps(tmp_path / "data", 4), output_dir=tmp_path / "out")
    moved = (tmp_path / "data").rename(tmp_path / "moved")
    assert torch.equal(embed(published, moved, output_dir=tmp_path / "out"), rows)
    assert sum(batch_sizes) == 4
    other = shutil.copytree(moved, tmp_path / "other")
    for file in other.iterdir():
        Image.open(file).rotate(180).save(file)
    with pytest.raises(ssl_models.UserError, match="other images"):
        embed(published, other, output_dir=tmp_path / "out")
    assert torch.equal(read_embeddings(tmp_path / "out")[1], rows)


def test_ctrl_c_keeps_the_last_finished_batch(published, tmp_path, monkeypatch, batch_sizes):
    data = write_bitmaps(tmp_path / "data", 20)
    flags = {"output_dir": tmp_path / "out", "batch_size": 4}
    features = Embedder.features

    def interrupted(embedder, batch):
        if len(batch_sizes) == 2:
            signal.raise_signal(signal.SIGINT)
        return features(embedder, batch)

    for _ in range(2):
        batch_sizes.clear()
        with monkeypatch.context() as patch:
            patch.setattr(Embedder, "features", interrupted)
            earlier_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
            with pytest.raises(KeyboardInterrupt):
                embed(published, data, **flags)
            signal.signal(signal.SIGINT, earlier_handler)
    batch_sizes.clear()
    rows = embed(published, data, **flags)
    assert batch_sizes == [4]
    assert_close(rows, embed(published, data))
    assert [file.name for file in (tmp_path / "out").glob("*.safetensors")] == ["embeddings-00000.safetensors"]


@pytest.mark.slow
@pytest.mark.distributed
def test_two_processes_embed_the_changed_files_again(published, tmp_path):
    data = write_bitmaps(tmp_path / "data", 9)
    flags = ["--weights", published, "--data", data, "--output-dir", tmp_path / "out", "--batch-size", 4]
    Forked("embed_images", flags, processes=2).wait().succeeded()
    picture(99).save(data / "004.bmp")
    output = Forked("embed_images", flags, processes=2).wait().succeeded().output
    assert "8 of the 9 embeddings, and 1 of files that have changed" in output
    assert_close(read_embeddings(tmp_path / "out")[1], embed(published, data))


def test_the_index_says_how_to_open_the_images_again(published, tmp_path):
    columns = {
        name: [{"bytes": encoded(picture(first_seed + row)), "path": None} for row in range(3)]
        for name, first_seed in (("before", 0), ("after", 10))
    }
    features = datasets.Features({name: datasets.Image() for name in columns})
    datasets.Dataset.from_dict(columns, features).to_parquet(tmp_path / "pairs.parquet")
    embed(published, tmp_path / "pairs.parquet", image_column="after", output_dir=tmp_path / "out")
    names, _, images = open_embeddings(tmp_path / "out")
    assert [images.read(name) for name in names] == [cell["bytes"] for cell in columns["after"]]


def test_a_bare_file_is_refused_where_its_normalisation_is_in_doubt(tmp_path):
    data = write_bitmaps(tmp_path / "data", 1)
    bare = tmp_path / "vit.safetensors"
    save_file(timm.create_model("test_vit", num_classes=0).state_dict(), bare)
    with pytest.raises(ssl_models.UserError, match=r"does not say how its images were normalised.*--mean 0\.5"):
        embed(bare, data, backbone="test_vit", image_size=160)
    assert len(embed(bare, data, backbone="test_vit", image_size=160, mean=(0.5,), std=(0.5,))) == 1


@pytest.mark.parametrize("name", ["embeddings", "photo_embeddings"])
def test_a_folder_of_ae64c93_keeps_its_crop_and_notices_a_changed_file(recorded, name):
    recorded_jobs.run_job(recorded, name)
    names, before = read_embeddings(recorded / name)
    assert json.loads((recorded / name / "index.json").read_text())["crop"] == "centre"
    first, second = (recorded / os.path.relpath(name, recorded_jobs.HERE) for name in names[:2])
    shutil.copy(second, first)
    recorded_jobs.run_job(recorded, name)
    assert_close(read_embeddings(recorded / name)[1], torch.cat([before[1:2], before[1:]]))


def test_weights_of_ae64c93_keep_the_centre(recorded, tmp_path):
    embed(recorded / "finished", recorded / "bands", output_dir=tmp_path / "out")
    assert_close(read_embeddings(tmp_path / "out")[1], read_embeddings(recorded / "embeddings")[1])


@pytest.mark.slow
@pytest.mark.parametrize("crop", ["whole", "centre"])
def test_a_run_hands_its_crop_and_its_scaling_to_embeddings_and_exports(tmp_path, crop):
    data = write_rasters(tmp_path / "data", 8, lambda x: x * np.float32(3))
    run = tmp_path / "run"
    flags = f"--backbone resnet10_narrow --image-size 32 --batch-size 4 --max-steps 1 --scale-each-file --crop {crop}"
    Forked("pretrain_barlow_twins", ["--data", data, "--output-dir", run, *flags.split()]).wait().succeeded()
    rows = embed(run, data)
    other_crop = "centre" if crop == "whole" else "whole"
    assert torch.equal(rows, embed(run, data, crop=crop))
    assert not torch.allclose(rows, embed(run, data, crop=other_crop))
    for name, given_flags, kept in (("same", [], crop), ("other", ["--crop", other_crop], other_crop)):
        flags = ["--weights", run, "--format", "timm", "--output-dir", tmp_path / name, *given_flags]
        Forked("export_weights", flags).wait().succeeded()
        record = json.loads((tmp_path / name / "export.json").read_text())
        assert record["preprocessing"]["crop"] == kept
        assert record["preprocessing"]["values"]["scales_each_file"]
        assert_close(embed(tmp_path / name, data), embed(run, data, crop=kept))
