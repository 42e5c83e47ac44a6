"""Embeddings only propose a pair of images. It is a copy once the whole pictures agree."""

import json
import shutil

import datasets
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from safetensors.torch import save_file
from support import recorded_jobs, release
from support.files import picture
from support.videos import Page

from ssl_models.core.errors import UserError
from ssl_models.core.page import page_names
from ssl_models.evaluation.duplicates.grouping import find_image_duplicates, open_embeddings
from ssl_models.evaluation.duplicates.groups import component_members
from ssl_models.evaluation.duplicates.proposals import centre_and_reduce, link_similar


def embedded(folder, names, data="", embeddings=None):
    """A folder as the manual describes it. By default all embeddings are equal, as if the network saw no difference."""
    folder.mkdir()
    save_file({"embeddings": torch.ones(len(names), 4) if embeddings is None else embeddings}, folder / "e.safetensors")
    (folder / "e.json").write_text(json.dumps({"names": list(map(str, names))}))
    shards = [{"embeddings": "e.safetensors", "names": "e.json"}]
    (folder / "index.json").write_text(json.dumps({"format_version": 1, "data": str(data), "shards": shards}))
    return folder


def groups_in(folder, threshold=None):
    found = find_image_duplicates(*open_embeddings(folder), threshold, torch.device("cpu"))
    return [[name.rpartition("/")[2] for name in group.items] for group in found.groups]


def groups_among(folder):
    return groups_in(embedded(folder / "out", sorted(folder.glob("*.*")), folder))


def page(seed, total="1234.50"):
    random = np.random.default_rng(seed)
    sheet = Image.new("RGB", (210, 200), "white")
    lines = ["".join(random.choice(list("etaoinshrdlu  "), 30)) for _ in range(9)]
    ImageDraw.Draw(sheet).text((10, 10), "\n".join([f"Total {total}", *lines]), "black", font_size=12)
    return sheet


def test_pages_forms_and_panoramas_that_differ_anywhere_are_no_copies(tmp_path):
    for seed in range(3):
        page(seed).save(tmp_path / f"page{seed}.jpg")
        wide = np.hstack([picture(10 + seed, 64, 64), picture(9, 64, 64), picture(20 + seed, 64, 64)])
        Image.fromarray(wide).save(tmp_path / f"wide{seed}.jpg")
    page(0, "1284.50").save(tmp_path / "one digit.jpg")
    picture(1, 64, 64).save(tmp_path / "colour.jpg")
    picture(1, 64, 64).convert("L").save(tmp_path / "grey.jpg")
    for seed in range(2):
        picture(2, 64, 64).save(tmp_path / f"film{seed}.gif", save_all=True, append_images=[picture(seed, 64, 64)])
        noise = np.random.default_rng(seed).integers(0, 5, (64, 64, 3))
        Image.fromarray((0.9 * np.asarray(picture(3, 64, 64)) + noise).astype(np.uint8)).save(tmp_path / f"{seed}.png")
        np.save(tmp_path / f"scan{seed}.npy", 100 * np.asarray(picture(4, 64, 64), np.uint16) + seed)
    assert groups_among(tmp_path) == []


@pytest.mark.parametrize("original", [page(0), picture(0, 210, 200)], ids=["page", "photo"])
def test_resized_and_reencoded_copies_are_found(tmp_path, original):
    original.save(tmp_path / "the original.bmp")
    original.save(tmp_path / "a.jpg", quality=40)
    original.save(tmp_path / "b.webp", quality=60)
    original.resize((105, 100), Image.Resampling.LANCZOS).save(tmp_path / "d.jpg")
    original.resize((120, 120), Image.Resampling.NEAREST).save(tmp_path / "e.png")
    ((keep, *copies),) = groups_among(tmp_path)
    assert (keep, sorted(copies)) == ("the original.bmp", ["a.jpg", "b.webp", "d.jpg", "e.png"])


def test_a_gif_is_a_copy_though_its_palette_lacks_a_rare_colour(tmp_path):
    grain = np.random.default_rng(0).integers(0, 60, (200, 200, 1))
    photo = Image.fromarray((np.asarray(picture(0, 200, 200)) // 4 + grain).astype(np.uint8))
    photo.paste("yellow", (50, 50, 55, 55))
    photo.save(tmp_path / "photo.bmp")
    photo.save(tmp_path / "a.gif")
    assert groups_among(tmp_path) == [["photo.bmp", "a.gif"]]


def test_a_thumbnail_does_not_chain_two_different_forms_together(tmp_path):
    page(0).save(tmp_path / "a.png")
    page(0, "1284.50").save(tmp_path / "b.png")
    page(0).resize((42, 40)).save(tmp_path / "thumbnail.png")
    assert groups_among(tmp_path) == [["a.png", "thumbnail.png"]]


def test_the_real_and_largest_file_is_kept(tmp_path):
    picture(0).save(tmp_path / "the photo.png")
    (tmp_path / "a.png").symlink_to("the photo.png")
    for name, side in (("the array", 128), ("b", 48)):
        np.save(tmp_path / f"{name}.npy", np.asarray(picture(1, 128, 128).resize((side, side))))
        np.save(tmp_path / f"{name} 16.npy", 9 * np.asarray(picture(2, 128, 128).resize((side, side)), np.uint16))
    (tmp_path / "linked").symlink_to(".")
    names = [*sorted(tmp_path.glob("*.*")), tmp_path / "linked/the photo.png"]
    assert groups_in(embedded(tmp_path / "out", names)) == [
        ["the array 16.npy", "b 16.npy"],
        ["the array.npy", "b.npy"],
        ["the photo.png", "a.png"],
    ]


def test_files_are_judged_as_they_are_now(tmp_path):
    files = [tmp_path / f"{name}.png" for name in "abcd"]
    out = embedded(tmp_path / "out", files, tmp_path / "gone")
    with pytest.raises(UserError, match="their new place"):
        groups_in(out)
    for file, seed in zip(files[1:], (0, 1, 0), strict=True):
        picture(seed).save(file)
    assert groups_in(out) == [["b.png", "d.png"]]


def test_a_threshold_limits_which_images_are_looked_at(tmp_path):
    files = [tmp_path / f"{name}.png" for name in "abc"]
    for file in files:
        picture(0).save(file)
    out = embedded(tmp_path / "out", files, embeddings=torch.tensor([[1.0, 0], [1, 0], [0, 1]]))
    assert (groups_in(out), groups_in(out, 0.9)) == ([["a.png", "b.png", "c.png"]], [["a.png", "b.png"]])


def test_images_are_linked_across_blocks_even_where_most_are_copies_of_one():
    rows = F.normalize(torch.randn(2200, 600, generator=torch.Generator().manual_seed(0)) + 0.5)
    rows[2199] = rows[7] + 0.002 * torch.randn(600)
    rows[100:2100] = rows[100] + 0.005 * torch.randn(2000, 600)
    components = component_members(link_similar(centre_and_reduce(rows), 0.9))
    assert [x.tolist() for x in components] == [[7, 2199], [*range(100, 2100)]]


def test_a_page_names_no_folder_of_the_machine():
    assert page_names(["/home/ann/photos/a.jpg", "/home/ann/photos/2024/b.jpg"]) == ["a.jpg", "2024/b.jpg"]
    assert page_names(["/home/ann/photos/a.jpg", "/mnt/disk/backup/a.jpg"]) == ["photos/a.jpg", "backup/a.jpg"]


def duplicates_by_the_script(folder, data):
    release.run(folder, "find_duplicates", f"--data {data} --json a.json --html a.html")
    return [group["items"] for group in json.loads((folder / "a.json").read_text())], Page(folder / "a.html")


def test_the_embeddings_of_ae64c93_serve_and_their_page_has_no_path(recorded):
    images = recorded / "streets/images"
    shutil.copy(images / "03.ppm", images / "30.ppm")
    groups, shown = duplicates_by_the_script(recorded, recorded / "photo_embeddings")
    assert groups == [[f"{recorded_jobs.HERE}/streets/images/{number}.ppm" for number in ("03", "30")]]
    assert (shown.pictures(), "streets" in shown.text) == (2, False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("data", "wanted"),
    [
        ("in", [["in/<b>2.png", "in/0.png"]]),
        ("in.zip", [["in.zip:<b>2.png", "in.zip:0.png"]]),
        ("in.parquet", [["row 2", "row 0"]]),
        ("scene --tile-size 40", [["tile 0_0", "tile 0_80"]]),
    ],
)
def test_files_members_rows_and_tiles_are_read_again(resnet_run, tmp_path, data, wanted):
    images = {"0.png": picture(0, 80, 80).resize((40, 40)), "1.png": picture(1, 40, 40), "<b>2.png": picture(0, 80, 80)}
    for folder in ("in", "scene"):
        (tmp_path / folder).mkdir()
    for name, image in images.items():
        image.save(tmp_path / "in" / name)
    shutil.make_archive(tmp_path / "in", "zip", tmp_path / "in")
    cells = [{"bytes": (tmp_path / "in" / name).read_bytes(), "path": None} for name in images]
    table = datasets.Dataset.from_dict({"image": cells}).cast_column("image", datasets.Image())
    table.to_parquet(tmp_path / "in.parquet")
    Image.fromarray(np.hstack([images[name] for name in ("0.png", "1.png", "0.png")])).save(tmp_path / "scene/a.png")
    release.run(tmp_path, "embed_images", f"--weights {resnet_run} --output-dir out --num-workers 0 --data {data}")
    groups, shown = duplicates_by_the_script(tmp_path, tmp_path / "out")
    assert [[name[-len(end) :] for name, end in zip(x, wanted[0], strict=True)] for x in groups] == wanted
    assert (shown.pictures(), tmp_path.name in shown.text) == (2, False)
