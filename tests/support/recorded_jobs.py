"""The jobs whose folders ae64c93 wrote into version_1/ae64c93/, and the data that they read.

The data is drawn anew for each test. Its formats hold no compression, so its bytes are the same with any library.
To record the jobs with another release, copy this file into its checkout, and run from its tests/ folder:
    PYTHONPATH=.. python -m support.recorded_jobs
"""

import json
import shutil
import signal
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import timm
import torch
from safetensors.torch import save_file

from support import release
from support.processes import ROOT, Forked
from support.videos import scenes, write_video

RECORDED = release.STORED / "ae64c93"
HERE = "/proc/self/cwd"
"""Runs keep the absolute paths of their weights. This one is right wherever a test has put the folder."""

_SHORT = "--max-steps 4 --save-every-steps 2 --log-every-steps 1 --batch-size 4 --num-workers 0"
_RESNET = f"--weights {HERE}/start_resnet --image-size 16"
_TWINS = f"{_SHORT} {_RESNET} --projector-widths 8"
_STREETS = f"{_SHORT} --weights {HERE}/start_resnet --image-size 32 --decoder-width 8 --data streets"
RUNS = {
    "held_out": ("pretrain_barlow_twins", f"{_TWINS} --data patients"),
    "held_out_identities": (
        "pretrain_barlow_twins",
        f"{_TWINS} --data patients/ill --pairs disjoint --holdout-share 0.2",
    ),
    "held_out_scenes": ("pretrain_vicreg", f"{_TWINS} --data bands --tile-size 16 --holdout-share 0.25"),
    "lars_from_weights": ("pretrain_barlow_twins", f"{_TWINS} --data patients/well --optimizer lars"),
    "dinov2": (
        "pretrain_dinov2",
        f"{_SHORT} --weights {HERE}/start_vit --image-size 16 --local-crops 1 --head-width 8 --bottleneck-width 4 "
        "--prototypes 8 --data patients/ill",
    ),
    "distill": (
        "distill",
        f"{_SHORT} {_RESNET} --teacher {HERE}/start_vit --teacher-image-size 16 --cache-teacher --data patients/ill/00",
    ),
    "legend": ("train_multitask", f"{_STREETS} --tasks segmentation depth --holdout-share 0.5"),
    "linear": ("evaluate_backbone", f"{_SHORT} {_RESNET} --protocol linear --data patients"),
}
"""Each run's script and flags. Its folder is as a stop after the second of its four steps would have left it."""

JOBS = {
    "finished": ("pretrain_barlow_twins", f"{_TWINS} --data bands --tile-size 40 --eval-data bands"),
    "embeddings": ("embed_images", f"--weights {HERE}/finished --data {HERE}/bands --num-workers 0 --shard-size 3"),
    "photo_embeddings": ("embed_images", f"{_RESNET} --image-size 96 --data {HERE}/streets/images --num-workers 0"),
    "predictions": (
        "predict_multitask",
        f"--weights {HERE}/legend/checkpoints/step-2 --data {HERE}/patients/ill/00 --num-workers 0",
    ),
    "export": ("export_weights", f"--weights {HERE}/finished --format timm --no-check"),
    "store": (
        "extract_video_features",
        f"--weights {HERE}/start_resnet --image-size 32 --pca-components 8 --data {HERE}/videos --num-workers 0",
    ),
}
"""These ran to their end."""

SEARCH = "--data store --query videos/03.mp4 --false-alarms 0.1"


def _write_ppm(file, pixels):
    file.parent.mkdir(parents=True, exist_ok=True)
    height, width, _ = pixels.shape
    file.write_bytes(b"P6 %d %d 255\n" % (width, height) + pixels.astype(np.uint8).tobytes())


def _write_npy(file, values):
    file.parent.mkdir(parents=True, exist_ok=True)
    np.save(file, values)


def _blocks(seed, shape, side, top):
    """Random whole numbers below `top`, each of which fills a square of that side."""
    coarse = np.random.RandomState(seed).randint(0, top, shape)  # NumPy never changes this generator's stream.
    return coarse.repeat(side, axis=0).repeat(side, axis=1)


def write_data(folder):
    for number in range(420):
        patient, slice_number = divmod(number, 10)
        file = folder / "patients" / ("ill", "well")[patient % 2] / f"{patient:02}" / f"{slice_number}.ppm"
        _write_ppm(file, _blocks(number, (4, 4, 3), 4, 256))
    for number in range(4):
        _write_npy(folder / "bands" / f"{number}.npy", _blocks(number, (20, 20, 4), 4, 3000).astype("<u2"))
    colours = np.array([[0, 0, 0], [255, 0, 0], [0, 255, 0]])
    for number in range(40):
        image = _blocks(number, (4, 6, 3), 8, 256)
        _write_ppm(folder / "streets/images" / f"{number:02}.ppm", image)
        _write_ppm(folder / "streets/masks" / f"{number:02}.ppm", colours[image.argmax(2)])
        _write_npy(folder / "streets/depth" / f"{number:02}.npy", (500 + 10 * image[..., 1]).astype("<u2"))
    (folder / "streets/classes.csv").write_text("name,r,g,b\nground,0,0,0\nleft_arm,255,0,0\nright_arm,0,255,0\n")


def _write_start(folder, architecture, arguments):
    torch.manual_seed(0)
    network = timm.create_model(architecture, num_classes=0, **arguments)
    folder.mkdir()
    save_file(
        {name: x + 0.05 * torch.randn_like(x) if x.ndim == 1 else x for name, x in network.state_dict().items()},
        folder / "model.safetensors",
    )
    pixels = {"input_size": [3, 16, 16], "mean": [0.5] * 3, "std": [0.25] * 3, "crop_pct": 0.875}
    config = {"architecture": architecture, "model_args": arguments, "pretrained_cfg": pixels}
    (folder / "config.json").write_text(json.dumps(config) + "\n")


def run_job(stored, name, extra="", **probe):
    script, flags = (RUNS | JOBS)[name]
    return release.run(stored, script, f"{flags} --output-dir {name} {extra}", **probe)


def _keep(scratch, name):
    """Copies a job's folder, without what is large or names this machine."""
    left_out = ("source.zip", "tensorboard", "train.log", ".lock", "side-by-side", "overlays")
    shutil.copytree(scratch / name, RECORDED / name, ignore=shutil.ignore_patterns(*left_out))
    for file in (RECORDED / name).rglob("*"):
        if file.suffix in (".json", ".yaml", ".md", ".py"):
            file.write_text(file.read_text().replace(str(scratch), HERE).replace(f"{ROOT}/", ""))


def record(scratch):
    write_data(scratch)
    _write_start(scratch / "start_resnet", "test_resnet", {"channels": [4, 4, 4, 4], "stem_width": 4})
    _write_start(scratch / "start_vit", "test_vit", {"embed_dim": 8, "depth": 3, "patch_size": 4, "img_size": 16})
    for number in range(12):
        write_video(scratch / "videos" / f"{number:02}.mp4", scenes(10 * number, 3, rate=1), rate=1)
    for name in RUNS:
        script, flags = RUNS[name]
        with chdir(scratch):
            stopped = Forked(script, f"{flags} --output-dir {name}".split(), signal=[2, signal.SIGTERM]).wait()
        assert stopped.status == 128 + signal.SIGTERM, stopped.output
    for name in JOBS:
        run_job(scratch, name)
    shutil.rmtree(scratch / "finished/checkpoints")
    release.run(scratch, "search_videos", f"{SEARCH} --json hits.json")
    for name in ("start_resnet", "start_vit", "videos", *RUNS, *JOBS):
        _keep(scratch, name)
    shutil.copy(scratch / "hits.json", RECORDED)

    changes = {}
    for name in RUNS:
        assert "Resuming at step 2" in run_job(scratch, name, float64=name not in release.IN_FLOAT32).output
        changes[name] = release.change_of_weights(scratch / name)
    scripts = {script.stem: release.settings(script) for script in sorted(ROOT.glob("scripts/[a-z]*.py"))}
    offered = {"scripts": scripts, "signatures": release.signatures(), "changes": changes}
    (RECORDED / "release.json").write_text(json.dumps(offered) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        record(Path(directory))
