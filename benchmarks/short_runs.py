"""A few steps of every script, launched as a user would, to find what is broken on a machine."""

import os
import re
import signal
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from time import monotonic

import torch
from made_photos import write_photos
from PIL import Image
from torchvision.models import resnet18

from ssl_models.data.workers import usable_cores

_BRIEF = "--max-steps 3 --batch-size 8 --eval-samples 16 --num-workers 1"
_PRETRAINING = f"{_BRIEF} --knn-bank-size 16"
_DENSE = f"train_multitask {_BRIEF}"

CHAINS: tuple[dict[str, str], ...] = (
    {
        "pretrain_clove": f"pretrain_clove {_PRETRAINING} --output-dir clove",
        "evaluate_backbone": "evaluate_backbone --weights clove --data builtin:digits",
        "embed_images": "embed_images --weights clove --data photos --output-dir embeddings",
        "export_weights": "export_weights --weights clove --format timm --output-dir exported",
    },
    {
        "train_multitask": f"{_DENSE} --output-dir dense",
        "evaluate_multitask": "evaluate_multitask --weights dense",
        "predict_multitask": "predict_multitask --weights dense --data photos --output-dir predictions",
    },
    {
        "import_checkpoint": "import_checkpoint resnet18.pth --output-dir imported",
        "extract_video_features": "extract_video_features --data videos --weights imported --image-size 64 --no-whiten "
        "--output-dir store",
        "search_videos": "search_videos --data store --query videos/0.mp4",
        "evaluate_retrieval": "evaluate_retrieval --data store --pairs pairs.csv",
        "find_duplicates": "find_duplicates --data store --html duplicates.html",
        "remove_videos": "remove_videos --data store --videos 0.mp4",
    },
    {"pretrain_barlow_twins": f"pretrain_barlow_twins {_PRETRAINING} --output-dir twins"},
    {"pretrain_simclr": f"pretrain_simclr {_PRETRAINING} --output-dir simclr"},
    {"pretrain_vicreg": f"pretrain_vicreg {_PRETRAINING} --output-dir vicreg"},
    {"pretrain_dinov2": f"pretrain_dinov2 {_PRETRAINING} --output-dir dinov2"},
    {"distill": f"distill {_PRETRAINING} --output-dir distill"},
    {
        "train_classifier": f"train_classifier {_BRIEF} --output-dir classifier",
        "predict_classes": "predict_classes --weights classifier --data photos --output-dir classes",
    },
    {"train_tca": f"train_tca {_BRIEF} --output-dir tca"},
    *(
        {f"train_multitask, {name}": f"{_DENSE} --architecture {name} --backbone swin_micro --output-dir {name}"}
        for name in ("pgt", "tit")
    ),
    {"check_data": "check_data --data photos"},
)
"""Each run's name and command. A chain's later runs use what the earlier ones wrote."""


def run_within(command: Sequence[str], folder: Path, limit: float) -> str | None:
    """Run `command` in `folder`, and return None if it succeeds.

    Otherwise show its output, and return the line that tells most. Raise `TimeoutError` after `limit` seconds.
    """
    with subprocess.Popen(
        command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace", start_new_session=True
    ) as process:
        try:
            output = process.communicate(timeout=max(limit, 0))[0]
        except subprocess.TimeoutExpired:
            raise TimeoutError from None
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    # The verdict of a few steps is chance, and says nothing about the machine.
    ran_to_its_end = "Error: The run ended with the verdict" in output
    if process.returncode == 0 or ran_to_its_end:
        return None
    print(output, file=sys.stderr, flush=True)
    return _most_telling_line(output, process.returncode)


def _most_telling_line(output: str, status: int) -> str:
    # The first error is the script's own. The launcher then adds its traceback.
    first_error = re.search(r"^(?:[\w.]*Error): .*", output, re.MULTILINE)
    if first_error:
        return first_error[0]
    return output.splitlines()[-1] if output else f"status {status}"


def write_inputs(folder: Path) -> None:
    """Write the photos, checkpoint, videos and pairs that the commands of `CHAINS` read."""
    photos = sorted(write_photos(folder / "photos", 4).iterdir())
    torch.save(resnet18().state_dict(), folder / "resnet18.pth")
    (folder / "pairs.csv").write_text("video,group\n0.mp4,a\n1.mp4,a\n2.mp4,b\n3.mp4,b\n")
    with suppress(ImportError):  # Without PyAV the video scripts fail, and the others still run.
        from made_clips import write_clip

        for number, photo in enumerate(photos):
            frames = [Image.open(photo).rotate(degrees) for degrees in range(4)]
            write_clip(folder / "videos" / f"{number}.mp4", frames)


def run_scripts(folder: Path, limit: float, chains: Sequence[dict[str, str]] = CHAINS) -> dict[str, str]:
    """Run the chains side by side. Print each run's outcome at once, "ok" or what went wrong, and return them all."""
    deadline = monotonic() + limit
    outcomes = {name: "" for chain in chains for name in chain}
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes", "1", "--module"]
    write_inputs(folder)

    def run_chain(chain: dict[str, str]) -> None:
        for name, command in chain.items():
            script_and_flags = f"ssl_models.scripts.{command}".split()
            try:
                problem = run_within([*launcher, *script_and_flags], folder, deadline - monotonic())
            except TimeoutError:
                problem = "unfinished"
            outcomes[name] = problem or "ok"
            print(f"{name}: {outcomes[name]}", file=sys.stderr, flush=True)

    with ThreadPoolExecutor(max(2, usable_cores() // 2)) as pool:
        list(pool.map(run_chain, chains))
    return outcomes
