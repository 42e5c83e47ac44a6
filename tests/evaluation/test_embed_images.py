import json
import shutil

import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file
from support.files import picture, read_embeddings, write_images
from support.gpu import on_gpu
from support.processes import Forked
from torch.testing import assert_close

import ssl_models


@pytest.fixture
def embed(twins_run, images):
    def run(folder, flags="", **options):
        usual = ["--weights", twins_run, "--data", images, "--output-dir", folder]
        return Forked("embed_images", [*usual, *flags.split()], **options).wait()

    return run


def with_timm(backbone, names):
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(backbone))
    return backbone(torch.stack([transform(Image.open(name)) for name in names]))


def test_rows_are_those_of_the_loaded_backbone_and_lie_beside_their_names(embed, twins_run, tmp_path):
    for index, name in enumerate(["train/a/=1+1.png", "train/b/é, 2.png", "val/a/3.png"]):
        (tmp_path / "data" / name).parent.mkdir(parents=True)
        picture(index, 32, 32).save(tmp_path / "data" / name)
    (tmp_path / "data/train/a/empty.png").touch()
    assert (
        "empty.png: it is empty. It is left out"
        in embed(tmp_path / "out", f"--data {tmp_path}/data").succeeded().output
    )
    names, rows = read_embeddings(tmp_path / "out")
    assert len(names) == 3
    assert_close(rows, with_timm(ssl_models.load(twins_run), names))
    assert json.loads((tmp_path / "out/index.json").read_text())["unreadable"] == [f"{tmp_path}/data/train/a/empty.png"]

    embed(tmp_path / "head", f"--data {tmp_path}/data --split val --features projector").succeeded()
    head = load_file(twins_run / "model.safetensors")
    statistics = (head[f"projector.1.{name}"] for name in ("running_mean", "running_var", "weight", "bias"))
    hidden = torch.nn.functional.batch_norm(rows[2:] @ head["projector.0.weight"].T, *statistics).relu()
    assert_close(read_embeddings(tmp_path / "head")[1], hidden @ head["projector.3.weight"].T)


def test_a_timm_folder_brings_its_own_size_and_preprocessing(embed, tmp_path):
    theirs = timm.create_model("test_vit").eval()
    theirs.pretrained_cfg |= {"crop_pct": 0.8, "mean": (0.1, 0.2, 0.3), "interpolation": "bilinear"}
    timm.models.save_for_hf(theirs, tmp_path / "vit", safe_serialization=True)
    (tmp_path / "data").mkdir()
    picture(0, 260, 200).save(tmp_path / "data/a.png")
    flags = f"--data {tmp_path}/data --weights {tmp_path}/vit --crop centre --show-dense 1 --show-neighbours 2"
    embed(tmp_path / "out", flags).succeeded()
    theirs.reset_classifier(0)
    names, rows = read_embeddings(tmp_path / "out")
    assert_close(rows, with_timm(theirs, names))


@pytest.mark.distributed
def test_shards_batches_and_processes_change_no_row(embed, tmp_path):
    embed(tmp_path / "one").succeeded()
    embed(
        tmp_path / "two", "--shard-size 21 --batch-size 8 --num-workers 1 --show-neighbours 1", processes=2
    ).succeeded()
    assert len(list(tmp_path.glob("two/*.safetensors"))) == 4
    (names, rows), (same_names, same_rows) = read_embeddings(tmp_path / "one"), read_embeddings(tmp_path / "two")
    assert names == same_names == sorted(set(names))
    assert_close(same_rows, rows)


def test_a_job_resumes_and_never_mixes_two(embed, images, tmp_path):
    data, out = shutil.copytree(images, tmp_path / "data"), tmp_path / "out"
    flags = f"--data {data} --shard-size 30"
    embed(out, flags).succeeded()
    whole, written = read_embeddings(out), (out / "embeddings-00000.safetensors").stat().st_mtime_ns
    for name in ("index.json", "embeddings-00001.json", "embeddings-00002.json", "embeddings-00002.safetensors"):
        (out / name).unlink()
    assert "already holds 60 of the 64" in embed(out, flags).succeeded().output
    assert (out / "embeddings-00000.safetensors").stat().st_mtime_ns == written
    assert torch.equal(read_embeddings(out)[1], whole[1])
    embed(out, f"{flags} --image-size 48").refused("other images, weights or settings")
    (data / "cat/000.jpg").rename(data / "cat/000a.jpg")
    embed(out, flags).refused("other images, weights or settings")


def test_pictures(embed, tmp_path):
    data = write_images(tmp_path / "data", 10)
    shutil.copytree(data, data / "copies")
    embed(tmp_path / "out", f"--data {data} --show-neighbours 3 --show-dense 9 --shard-size 7").succeeded()
    neighbours = Image.open(tmp_path / "out/neighbours.png")
    assert neighbours.size == (9 * 130 + 2, 3 * 130 + 2)
    query, nearest, second = (neighbours.crop((130 * at, 0, 130 * at + 130, 392)).tobytes() for at in range(3))
    assert query == nearest != second
    assert Image.open(tmp_path / "out/dense.png").size == (8 * 130 + 2, 4 * 130 + 2)


@pytest.mark.slow
@pytest.mark.gpu
def test_a_gpu_embeds_as_a_cpu_does(embed, twins_run, images, tmp_path):
    embed(tmp_path / "cpu").succeeded()
    flags = ["--weights", twins_run, "--data", images, "--output-dir", tmp_path / "gpu", "--show-neighbours", 2]
    on_gpu("embed_images", flags).succeeded()
    (names, rows), (found_names, found) = (read_embeddings(tmp_path / name) for name in ("cpu", "gpu"))
    assert found_names == names
    assert_close(found, rows, rtol=1e-4, atol=1e-5)
