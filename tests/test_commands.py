"""Every command of the manual parses, and those that show how to use the product run, at tiny sizes."""

import re
import shlex
import shutil

import numpy as np
import pydicom
import pytest
import timm
import torch
from support.dense import labels_of, save, write_nyud
from support.files import picture, write_images
from support.maps import write_with_gdal
from support.methods import unseen_beside
from support.processes import ROOT, Forked
from support.rasters import grey, with_noise
from support.scripts import parse
from support.transformers_models import save_transformers
from support.videos import scenes, write_video
from support.volumes import write_cases

PAGES = {page.stem: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
MEASUREMENTS = ("results",)
"""Their commands take minutes or hours, and real data. They are only parsed."""
NOT_OURS = ("pip", "pytest", "git", "cd")

_SHORT = "--max-steps 1 --batch-size 4 --num-workers 0"
_PRETRAINING = f"{_SHORT} --backbone resnet18 --image-size 32 --output-stride 32 --eval-samples 4"
TINY = {
    "pretrain_clove": f"{_PRETRAINING} --knn-bank-size 4 --projector-width 16",
    "pretrain_barlow_twins": f"{_PRETRAINING} --projector-widths 16",
    "pretrain_simclr": f"{_PRETRAINING} --knn-bank-size 4 --projector-width 16",
    "pretrain_vicreg": f"{_PRETRAINING} --knn-bank-size 4 --projector-widths 16",
    "custom_vicreg": f"{_PRETRAINING} --knn-bank-size 4 --projector-widths 16",
    "pretrain_dinov2": f"{_SHORT} --image-size 32 --eval-samples 4 --knn-bank-size 4 --head-width 16",
    "distill": f"{_PRETRAINING} --knn-bank-size 4",
    "train_classifier": f"{_SHORT} --eval-samples 4",
    "train_multitask": f"{_SHORT} --image-size 32 --eval-samples 2 --no-pretrained",
    "train_tca": _SHORT,
    "extract_video_features": "--weights runs/clove-photos --image-size 32 --no-whiten",
}


def commands(page):
    """Each as its script and flags. A launcher's config must exist."""
    text = "".join(re.findall(r"^```bash\n(.*?)^```", page.read_text(), re.S | re.M)).replace("\\\n", "")
    for line in re.split(r"\n|&&", text):
        words = shlex.split(re.sub(r'"\$\(python -m ssl_models (\w+)\)"', r"accelerate_configs/\1.yaml", line), True)
        if words and words[0] not in NOT_OURS and words != ["python", "-m", "ssl_models"]:
            words = [re.sub(r"^ssl_models\.scripts\.(\w+)", r"scripts/\1.py", word) for word in words]
            at = next(at for at, word in enumerate(words) if word.endswith(".py"))
            assert all(
                (ROOT / word).is_file() for word in words[: at + 1] if word.endswith((".yaml", ".sbatch", ".py"))
            )
            yield ROOT / words[at], words[at + 1 :]


@pytest.mark.parametrize("page", MEASUREMENTS)
def test_a_measurements_commands_parse(page):
    found = [parse(script, flags) for script, flags in commands(PAGES[page]) if flags and script.parent.name != "tests"]
    assert found


@pytest.fixture(scope="module")
def home(images, dense, store, resnet_run, twins_run, tmp_path_factory):
    """What the manual supposes that its reader has."""
    home = tmp_path_factory.mktemp("home")
    people = write_images(home / "people", 12, classes=("ann", "bo", "cy"))
    people_again = write_images(home / "people_again", 12, classes=("ann", "bo", "cy"), first_seed=500)
    links = {"photos": images, "rooms": dense, "strangers": people}
    links |= {"dataset/train_knn": people, "dataset/test_knn": people_again}
    links |= dict.fromkeys(("labelled/train", "datasets/photos", "datasets/imagenet/train"), images)
    links |= {x: unseen_beside(images) for x in ("labelled/val", "datasets/imagenet/val")}
    links |= {f"made/barlow-twins-{x}": twins_run for x in ("photos", "people", "dataset")}
    for name, target in (links | {"made/clove-photos": resnet_run, "features": store}).items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).symlink_to(target)
    # Folders that are named as Hub ids stand in for the downloads.
    save_transformers("dinov2", home / "facebook" / "dinov2-small")
    save_transformers("resnet", home / "microsoft" / "resnet-50")
    for seed in range(2):
        bands = with_noise(grey(seed, 300, 260), 13, 3).transpose(2, 0, 1)
        write_with_gdal(home / "sentinel" / f"{seed}.tif", bands, tiled=True)
        save(home / "flooded" / "water" / f"{seed}.png", np.uint8(grey(seed, 300, 260) > 127))
    shutil.copytree(home / "sentinel", home / "flooded" / "images")
    (home / "ct").mkdir()
    for number in range(4):
        shutil.copy(pydicom.data.get_testdata_file("CT_small.dcm"), home / "ct" / f"{number}.dcm")
    write_cases(home / "scans", 5)
    write_nyud(home / "datasets")
    for seed, split in enumerate(["train"] * 4 + ["val"] * 2):
        save(home / "scenes" / split / "images" / f"{seed}.png", picture(seed))
        save(home / "scenes" / split / "masks" / f"{seed}.png", labels_of(picture(seed))["rooms"].astype(np.uint8))
        street = np.uint8([[128, 64, 128], [128, 128, 128], [0, 0, 0]])[np.asarray(picture(seed)).argmax(2)]
        save(home / "CamVid" / split / f"{seed}.png", picture(seed))
        save(home / "CamVid" / f"{split}_labels" / f"{seed}_L.png", street)
    (home / "CamVid" / "class_dict.csv").write_text("name,r,g,b\nRoad,128,64,128\nSky,128,128,128\nVoid,0,0,0\n")
    for seed in range(3):
        write_video(home / "videos" / f"{seed}.mp4", scenes(10 * seed, 2))
    shutil.copy(home / "videos" / "1.mp4", home / "clip.mp4")
    (home / "groups.csv").write_text("Identity,Group\nann,a\nbo,a\ncy,b\n")
    (home / "labels.csv").write_text("video,group\n" + "".join(f"v{x:03},{x // 4}\n" for x in range(16)))
    (home / "single_task.json").write_text('{"semseg_mIoU": 40}')
    torch.save(timm.create_model("resnet18").state_dict(), home / "checkpoint.pth")
    return home


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(name, marks=() if name == "README" else pytest.mark.slow)
        for name, page in PAGES.items()
        if name not in MEASUREMENTS and [*commands(page)]
    ],
)
def test_a_pages_commands_run_in_their_order(home, tmp_path, monkeypatch, page):
    """The launcher's part is left out; training/test_processes.py covers its configs."""
    for entry in home.iterdir():
        (tmp_path / entry.name).symlink_to(entry)
    (tmp_path / "runs").mkdir()
    monkeypatch.chdir(tmp_path)
    for number, (script, flags) in enumerate(commands(PAGES[page])):
        flags = [re.sub("^/datasets", "datasets", flag) for flag in flags] + TINY.get(script.stem, "").split()
        if "--epochs" in flags:  # TINY sets the length.
            del flags[flags.index("--epochs") : flags.index("--epochs") + 2]
        if "--weights" in flags and script.stem.startswith("pretrain"):
            flags = re.sub(r" --backbone resnet18| --output-stride 32", "", " ".join(flags)).split()
        for run in (tmp_path / flag for flag in flags if flag.startswith("runs/")):
            if not run.exists() and (home / "made" / run.name).exists():
                run.symlink_to(home / "made" / run.name)
        if "nyud_pgt" in flags:
            flags += ["--backbone", "swin_micro"]
        elif script.stem.startswith(("pretrain", "train", "distill")) and "--output-dir" not in flags:
            flags += ["--output-dir", f"run{number}"]
        output = Forked(script.with_suffix(""), flags, environment={"HOME": str(tmp_path)}).wait().succeeded().output
        assert not re.search(r"\wWarning\b|^[WE]\d{4} ", output, re.M), (
            output
        )  # A library's, as Python or torch prints it.
