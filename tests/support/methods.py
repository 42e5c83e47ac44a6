"""The training scripts that the shared promises are tested on. A method joins by adding a row."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import pytest

from support.dense import TASKS, write_dense
from support.files import write_images
from support.gpu import on_gpu, on_stub
from support.processes import Forked, Launched
from support.videos import clips, unseen_store, write_store


@dataclass(frozen=True)
class Method:
    script: str
    tiny: str
    """Flags that make a step take milliseconds."""
    dropout: str
    """Flags that make the network itself draw random numbers."""
    scores: tuple[str, ...]
    """Some of those that its evaluations log."""
    step_graphs: int
    """What a step of two micro-batches compiles, the views included."""
    bf16_error: float
    """The most that bf16 may change its first loss."""
    weight_error: float = 1e-10
    """Between equal float64 runs. Adam magnifies the rounding in a gradient that is truly 0, as before a norm."""
    more_views: int = 0
    """Further sizes of its views, each of which compiles the same code again in the first step."""
    variant: str = ""
    """Tells apart the rows of one script."""

    @property
    def name(self):
        return self.variant or self.script

    @property
    def pretrains(self):
        return not self.script.startswith("train")

    @property
    def takes_class_folders(self):
        return self.pretrains or self.script == "train_classifier"

    @property
    def data_fixture(self):
        """The name of the fixture that has data for it."""
        if self.takes_class_folders:
            return "images"
        return "dense" if self.takes_images else "store"

    @property
    def takes_images(self):
        return self.script != "train_tca"

    def write_data(self, folder, count, first_seed=0):
        """Its images are cat/000.jpg, dog/001.jpg and so on, in `image_folder`."""
        if not self.takes_images:
            return write_store(folder, clips(count, first_seed))
        return (write_images if self.takes_class_folders else write_dense)(folder, count, first_seed=first_seed)

    def image_folder(self, data):
        return data if self.takes_class_folders else data / "images"


def _dense(architecture, tiny, dropout):
    return Method(
        "train_multitask",
        variant=architecture,
        tiny=f"--architecture {architecture} {tiny} --tasks {TASKS} --image-size 32 --drop-path 0 --decoder-width 8 "
        "--learning-rate 1e-4",
        dropout=f"--drop-path 0.3 {dropout}",
        scores=("rooms_mIoU", "depth_RMSE", "normals_mErr", "edges_loss", "overall"),
        step_graphs=2,
        bf16_error=0.5,
        weight_error=1e-8,
    )


def _video(encoder, tiny):
    return Method(
        "train_tca",
        variant=encoder,
        tiny=f"--encoder {encoder} {tiny} --dropout 0 --negatives 3 --max-frames 6 --bank-size 40 "
        "--learning-rate 1e-4 --key-momentum 0.9",
        dropout="--dropout 0.2",
        scores=("mAP", "plain_mAP"),
        step_graphs=2,
        bf16_error=0.5,
        weight_error=1e-8,
    )


METHODS = [
    Method(
        "pretrain_clove",
        tiny="--backbone test_resnet --image-size 32 --output-stride 8 --local-crops 2 --projector-width 32 "
        "--embedding-size 16 --attention-heads 2",
        dropout="--attention-dropout 0.2",
        scores=("knn_top1", "dense_match", "effective_rank"),
        step_graphs=2,
        bf16_error=0.1,
    ),
    Method(
        "pretrain_barlow_twins",
        tiny="--backbone test_resnet --image-size 32 --output-stride 16 --projector-widths 32 16",
        dropout="--drop-path 0.3",
        scores=("knn_top1", "view_match", "effective_rank"),
        step_graphs=3,
        bf16_error=0.5,
    ),
    Method(
        "pretrain_vicreg",
        tiny="--backbone test_resnet --image-size 32 --output-stride 16 --projector-widths 32 16",
        dropout="",
        scores=("knn_top1", "view_match", "effective_rank"),
        step_graphs=3,
        bf16_error=0.5,
    ),
    Method(
        "pretrain_simclr",
        tiny="--backbone test_resnet --image-size 32 --output-stride 16 --views 3 --projector-width 32 "
        "--embedding-size 16",
        dropout="--drop-path 0.3",
        scores=("knn_top1", "view_match", "effective_rank"),
        step_graphs=3,
        bf16_error=0.2,
        weight_error=1e-8,
    ),
    Method(
        "distill",
        tiny="--teacher builtin:gradients --teacher-image-size 40 --backbone test_resnet --image-size 32 "
        "--output-stride 16",
        dropout="--drop-path 0.3",
        scores=("knn_top1", "neighbour_match", "teacher_knn_top1", "effective_rank"),
        step_graphs=4,
        more_views=1,
        bf16_error=0.2,
        weight_error=1e-8,
    ),
    Method(
        "pretrain_dinov2",
        tiny="--backbone vit_narrow_patch8 --image-size 32 --local-crops 2 --head-width 32 --bottleneck-width 16 "
        "--prototypes 24",
        dropout="--drop-path 0.3",
        scores=("knn_top1", "view_match", "effective_rank"),
        step_graphs=3,
        bf16_error=0.5,
        weight_error=1e-8,
    ),
    _dense("multi_decoder", "--backbone test_resnet --no-pretrained --output-stride 16", ""),
    _dense(
        "pgt",
        "--backbone swin_micro --prompts 2 --decoder-depths 2 --decoder-heads 2 --decoder-drop-path 0",
        "--decoder-drop-path 0.2 --decoder-dropout 0.1 --decoder-attention-dropout 0.1",
    ),
    _dense("tit", "--backbone swin_micro --task-vector-size 4 --task-map-channels 2", ""),
    _video(
        "transformer", "--heads 2 --feedforward-width 16 --mlp --no-identity-start --loss circle_reference --gamma 4"
    ),
    _video("nextvlad", "--clusters 3 --groups 2 --output-width 16"),
    # methods/classifier/test_runs.py has the same promises with trained weights and images for validation.
    Method(
        "train_classifier",
        tiny="--weights None --backbone test_resnet --image-size 32 --output-stride 16 --validation-share 0",
        dropout="",
        scores=("val_top1", "val_loss"),
        step_graphs=2,
        bf16_error=0.1,
        weight_error=1e-8,
    ),
]


def method_named(name):
    return next(method for method in METHODS if method.name == name)


FIRST_IS_QUICK = [
    pytest.param(method, id=method.name, marks=() if method is METHODS[0] else pytest.mark.slow) for method in METHODS
]
"""The parameters of the `train` fixture. A test of shared code is quick on the first method, and slow on the others."""

quick_on_every_method = pytest.mark.parametrize("train", METHODS, ids=lambda method: method.name, indirect=True)


def unseen_beside(data):
    """Where a `Trainer` finds other images to score on, so that it holds none of `data` out."""
    return Path(f"{data}-unseen")


class Trainer:
    """One method's script at its tiny size: 12 steps of 8 images, each logged. Later flags win."""

    def __init__(self, method, data):
        self.method, self.data = method, data

    def flags(self, output, extra=""):
        usual = (
            "--batch-size 8 --max-steps 12 --log-every-steps 1 --num-workers 0 --warmup-epochs 0.5 --eval-samples 16"
        )
        flags = [*f"{self.method.tiny} {usual}".split(), "--data", self.data, "--output-dir", output]
        if not self.method.takes_images and not re.search("--holdout-share|--eval-(data|pairs|samples)", extra):
            flags += ["--eval-data", unseen_store(), "--eval-samples", "2000"]  # Training videos give no score.
        chooses_data = any(word in extra.split() for word in ("--data", "--eval-data", "--holdout-share"))
        if unseen_beside(self.data).exists() and not chooses_data:
            flags += ["--eval-data", unseen_beside(self.data)]
        return [*flags, *extra.split()]

    def start(self, output, extra="", **options):
        return Forked(self.method.script, self.flags(output, extra), **options)

    def __call__(self, output, extra="", **options):
        return self.start(output, extra, **options).wait()

    def launch(self, output, extra="", **options):
        return Launched(self.method.script, self.flags(output, extra), **options)

    def on_gpu(self, output, extra="", **options):
        return on_gpu(self.method.script, self.flags(output, extra), **options)

    def counts(self, output, extra="", stub="", **options):
        """What the stub GPU counts in a step that logs nothing, by default the fourth."""
        flags, file = self.flags(output, f"--log-every-steps 12 {extra}"), output / "counts.json"
        on_stub(self.method.script, flags, f"--mode counts --json {file} {stub}", **options).succeeded()
        return json.loads(file.read_text())
