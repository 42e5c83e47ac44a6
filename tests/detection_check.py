"""Compare exports with the real Detectron2 and MMDetection, which need environments of their own.

python tests/detection_check.py FOLDER

It makes both environments in FOLDER from conda-forge (about 2 GB each; needs micromamba), trains each backbone for a
few steps, and exports it with --check-with. That builds Mask R-CNN FPN from the shipped settings, and feeds it an image
through the library's own preprocessing.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

from support.files import write_images
from support.processes import Forked

PACKAGES = {"detectron2": ["detectron2=*=cpu*"], "mmdetection": ["mmdet=3.3.0", "mmcv=2.1.0=cpu*"]}
BACKBONES = {
    "resnet18": PACKAGES,
    "resnet50": PACKAGES,
    "resnext50_32x4d": PACKAGES,
    "resnet50x2": PACKAGES,
    "wide_resnet50_2": ["detectron2"],
    "resnet18d": ["mmdetection"],
    "resnet50d": ["mmdetection"],
}
TRAINING = "--image-size 64 --output-stride 32 --local-crops 0 --projector-width 32 --batch-size 8 --max-steps 4"
TRAINING += " --base-learning-rate 30 --warmup-epochs 0 --eval-samples 2 --knn-bank-size 2"


def python_with(name, folder):
    python = folder / name / "bin" / "python"
    if not python.exists():
        subprocess.run(
            ["micromamba", "create", "-qy", "-p", folder / name, "-c", "conda-forge", *PACKAGES[name]], check=True
        )
    return python


def errors(backbone, folder, scratch):
    flags = ["--backbone", backbone, "--data", write_images(scratch / "images", 16), "--output-dir", scratch / "run"]
    Forked("pretrain_clove", [*TRAINING.split(), *flags]).wait().succeeded()
    for name in BACKBONES[backbone]:
        flags = ["--weights", scratch / "run", "--format", name, "--output-dir", scratch / name]
        Forked("export_weights", [*flags, "--check-with", python_with(name, folder)]).wait().succeeded()
        yield name, json.loads((scratch / name / "export.json").read_text())["relative_error"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--backbones", nargs="+", choices=BACKBONES, default=list(BACKBONES))
    arguments = parser.parse_args()
    for each in arguments.backbones:
        with tempfile.TemporaryDirectory() as temporary:
            for consumer, error in errors(each, arguments.folder.absolute(), Path(temporary)):
                print(f"{each} in {consumer}: relative error {error:.1e}", flush=True)
                assert error < 1e-5
