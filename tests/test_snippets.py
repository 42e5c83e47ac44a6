"""Every Python block of the manual and of a model card runs as it stands, in a process of its own."""

import os
import re

import pytest
from support.files import picture, put_in_hub_cache
from support.processes import ROOT, Forked, call_apart, run_python


def blocks(file):
    return re.findall(r"^```python\n(.*?)^```", file.read_text(), re.S | re.M)


PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SNIPPETS = {f"{page.name}-{number}": code for page in PAGES for number, code in enumerate(blocks(page), 1)}


@pytest.fixture(scope="module")
def workplace(resnet_run, dense_run, tca_run, images, tmp_path_factory):
    """Holds the files that the manual speaks of."""
    folder = tmp_path_factory.mktemp("workplace")
    (folder / "runs").mkdir()
    (folder / "runs" / "clove-photos").symlink_to(resnet_run)
    (folder / "runs" / "multi-decoder-rooms").symlink_to(dense_run)
    (folder / "runs" / "tca-store").symlink_to(tca_run)
    (folder / "photos").symlink_to(images)
    head_only = ["--weights", resnet_run, "--data", images, "--epochs", 0, "--output-dir", folder / "classifier"]
    Forked("train_classifier", head_only).wait().succeeded()
    picture(0).save(folder / "photo.jpg")
    put_in_hub_cache(folder, "your-name/clove-photos", resnet_run / "backbone")
    embedding = ["--weights", resnet_run, "--data", images, "--output-dir", folder / "embeddings"]
    Forked("embed_images", embedding).wait().succeeded()
    export = ["--weights", resnet_run, "--format", "torchvision", "--output-dir", folder / "exported", "--no-check"]
    Forked("export_weights", export).wait().succeeded()
    return folder


def _execute(code, folder):
    os.chdir(folder)
    exec(code, {})


@pytest.mark.slow
@pytest.mark.parametrize("name", SNIPPETS)
def test_the_manual(workplace, name):
    if "your-name/" in SNIPPETS[name]:  # The Hub's client finds its cache when it is imported.
        run_python(SNIPPETS[name], workplace, {"HF_HUB_CACHE": str(workplace)})
    else:
        call_apart(_execute, SNIPPETS[name], workplace).succeeded()


@pytest.mark.slow
def test_the_model_card(resnet_run, workplace):
    ours, in_timm = blocks(resnet_run / "backbone" / "README.md")
    run_python(ours, resnet_run / "backbone")
    trained = f"{in_timm}assert backbone.bn1.num_batches_tracked > 0\n"
    from_hub = trained.replace("local-dir:.", "hf-hub:your-name/clove-photos")
    run_python(trained + from_hub, resnet_run / "backbone", {"HF_HUB_CACHE": str(workplace)})
