"""Making images, and reading what a run wrote."""

import io
import json
import re
import shutil

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file


def picture(seed, width=40, height=36):
    """Smooth colours that differ from place to place."""
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 5, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def write_images(folder, count, classes=("cat", "dog"), first_seed=0):
    for index in range(count):
        file = folder / (classes[index % len(classes)] if classes else "") / f"{index:03}.jpg"
        file.parent.mkdir(parents=True, exist_ok=True)
        picture(first_seed + index, 36 + index % 7, 44 - index % 5).save(file)
    return folder


def metrics(run, key):
    """{step: value}; fails if a step holds the key twice."""
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    pairs = [(line["step"], line[key]) for line in lines if key in line]
    assert len(pairs) == len(dict(pairs)), pairs
    return dict(pairs)


def checkpoint_steps(run):
    return sorted(int(folder.name.removeprefix("step-")) for folder in run.glob("checkpoints/step-*"))


def stored_state(run, step=None):
    """The weights, teacher and optimizer state of a checkpoint, by default the newest."""
    folder = run / "checkpoints" / f"step-{step or checkpoint_steps(run)[-1]}"
    return load_file(folder / "model.safetensors") | load_file(folder / "optimizer.safetensors")


def assert_same_run(first, second):
    """Bit for bit."""
    torch.testing.assert_close(stored_state(first), stored_state(second), rtol=0, atol=0)
    torch.testing.assert_close(*(load_file(run / "model.safetensors") for run in (first, second)), rtol=0, atol=0)
    scores = set(re.findall(r'"(eval/\w+)"', (first / "metrics.jsonl").read_text()))
    assert scores
    for key in ("loss", "learning_rate", *scores):
        assert metrics(first, key) == metrics(second, key) != {}


def read_embeddings(folder):
    """(names, embeddings) of what embed_images wrote."""
    shards = json.loads((folder / "index.json").read_text())["shards"]
    names = [name for shard in shards for name in json.loads((folder / shard["names"]).read_text())["names"]]
    return names, torch.cat([load_file(folder / shard["embeddings"])["embeddings"] for shard in shards])


def put_in_hub_cache(cache, name, folder):
    """As if `folder` had been uploaded as `name` and fetched once. With HF_HUB_OFFLINE, the Hub's client finds it."""
    repository, commit = cache / f"models--{name.replace('/', '--')}", "0" * 40
    shutil.copytree(folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
