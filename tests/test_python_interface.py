import pickle
import re
import runpy

import pytest
import torch
from PIL import Image
from support.files import picture, put_in_hub_cache, read_embeddings
from support.processes import ROOT, Forked, run_python
from torch.testing import assert_close

import ssl_models
from ssl_models.data.sources.demo import open_demo


def test_the_public_names_exist_and_are_those_of_the_manual():
    own_names = (ROOT / "docs" / "python.md").read_text().partition("## Your own script")[0]
    listed = re.findall(r"^\| `(\w+)", own_names, re.M)
    assert sorted(listed) == sorted(ssl_models.__all__)
    assert all(getattr(ssl_models, name) for name in listed)


@pytest.mark.slow
def test_the_parts_import_neither_accelerate_nor_datasets_and_the_package_not_even_torch():
    program = "import sys, ssl_models; print('torch' in sys.modules); from ssl_models import *"
    assert run_python(f"{program}; print({{'accelerate', 'datasets'}} & set(sys.modules))") == "False\nset()\n"


def test_preprocess_gives_what_embed_images_gives(twins_run, tmp_path):
    (tmp_path / "data").mkdir()
    turned = Image.Exif()
    turned[0x0112] = 6
    picture(0, 300, 200).save(tmp_path / "data" / "large.png", exif=turned)
    picture(1, 20, 30).convert("LA").save(tmp_path / "data" / "small.png")
    flags = ["--weights", twins_run, "--data", tmp_path / "data", "--output-dir", tmp_path / "out"]
    Forked("embed_images", flags).wait().succeeded()
    names, rows = read_embeddings(tmp_path / "out")
    backbone = ssl_models.load(twins_run)
    assert pickle.dumps(backbone.preprocess)  # DataLoader workers may need that.
    for images in (names, map(Image.open, names)):
        assert_close(backbone(torch.stack([backbone.preprocess(image) for image in images])), rows)
    with pytest.raises(ssl_models.UserError, match=r"Cannot read .*index\.json"):
        backbone.preprocess(tmp_path / "index.json")


def test_keys_decide_the_views():
    views = ssl_models.RandomViews(
        [[ssl_models.ViewSpec(size=16, area=(0.2, 1))]], ssl_models.Preprocessing(image_size=16)
    )
    (same,), _ = views(ssl_models.pack_images([picture(0)] * 3, side=64, keys=[5, 6, 5]))
    (drawn,), _ = views(ssl_models.pack_images([picture(0)] * 2, side=64))
    assert torch.equal(same[0], same[2])
    assert not torch.equal(same[0], same[1])
    assert not torch.equal(*drawn)


def test_lars_takes_a_closure_and_a_groups_own_momentum():
    weight = torch.nn.Parameter(torch.ones(1))
    optimizer = ssl_models.Lars([{"params": [weight], "momentum": 0.5}], lr=1, momentum=0, trust=None)

    def closure():
        optimizer.zero_grad()
        (loss := weight.sum()).backward()
        return loss.item()

    assert [optimizer.step(closure) for _ in range(3)] == [1, 0, -1.5]


@pytest.mark.slow
def test_a_hub_id_works_in_the_scripts_and_a_missing_one_says_why(twins_run, images, tmp_path):
    put_in_hub_cache(tmp_path, "someone/model", twins_run / "backbone")
    program = f"""if True:
        import runpy, sys
        for weights in ("someone/model@main", "someone/absent"):
            sys.argv = ["", "--weights", weights, "--data", {str(images)!r}, "--output-dir", "out"]
            sys.stderr = sys.stdout
            try:
                runpy.run_path({str(ROOT / "scripts" / "embed_images.py")!r}, run_name="__main__")
            except SystemExit:
                pass
    """
    output = run_python(program, tmp_path, {"HF_HUB_CACHE": str(tmp_path)})
    assert "Network: test_resnet from someone/model@main" in output
    assert "someone/absent does not exist here, so it was taken for a Hub id" in output
    ours = ssl_models.load(twins_run)
    names, rows = read_embeddings(tmp_path / "out")
    assert_close(rows[0], ours(ours.preprocess(names[0])[None])[0])


def run_example(name, *arguments):
    program = f"import runpy, sys, torch; torch.manual_seed(0); sys.argv[1:] = {list(map(str, arguments))}"
    return run_python(f"{program}; runpy.run_path({str(ROOT / 'examples' / name)!r}, run_name='__main__')")


@pytest.mark.slow
def test_the_own_loop_example_learns(tmp_path):
    digits = open_demo()["train"]()
    for index in range(128):
        (tmp_path / f"{index}.png").write_bytes(digits.read(index))
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", run_example("own_loop.py", tmp_path, 3))]
    assert min(losses[1:]) < 0.97 * losses[0], losses


def test_the_own_loop_example_names_a_folder_without_images(tmp_path):
    main = runpy.run_path(str(ROOT / "examples" / "own_loop.py"))["main"]
    with pytest.raises(SystemExit, match="absent holds 0 JPEG or PNG"):
        main(tmp_path / "absent", 1)


@pytest.mark.slow
def test_the_deeplab_example_learns(twins_run):
    assert float(re.search(r"accuracy: (\S+)%", run_example("finetune_deeplab.py", twins_run, 40))[1]) > 80
