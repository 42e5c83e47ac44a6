"""Match or no match, spans, duplicates, a store's upkeep and the reports."""

import json
import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from copy_measures import localisation_ap, micro_ap, segment_scores
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps
from sklearn.metrics import average_precision_score
from support.files import picture
from support.processes import Forked
from support.videos import Page, clips, edited, extract, scenes, shots, write_store, write_video

from ssl_models.core.errors import UserError
from ssl_models.video.duplicates.grouping import find_video_duplicates
from ssl_models.video.features import removal
from ssl_models.video.features.shards import ShardWriter, Stored, StoredVideo
from ssl_models.video.features.store import open_store
from ssl_models.video.search.bars import without_bars
from ssl_models.video.search.calibration import ASSUMED, calibrate
from ssl_models.video.search.hits import search
from ssl_models.video.search.opening import open_collection, open_query
from ssl_models.video.search.queries import Query
from ssl_models.video.search.report import in_words

ODD = "<img src=x onerror=alert(1)>&amp;.mp4"


def made(folder, videos, others=20):
    others = {f"other-{seed:03}": shots(1000 + seed, 10) for seed in range(others)}
    return open_collection(str(write_store(folder, videos | others)))


def asked(collection, *parts, noise=0.5, **options):
    frames = edited(torch.cat(parts), noise=noise)
    query = Query.of_stored(frames, torch.arange(len(frames)))
    return search(collection, collection.prepared(query), calibrate(collection, 0.05).score, 10, **options)


def matches(answer):
    return {x.video: [[*span.query_span, *span.video_span] for span in x.spans] for x in answer.hits if x.match}


def test_the_measures_on_the_worked_example_and_against_scikit_learn():
    true, predicted = {"pair": [((0, 10), (20, 30))]}, ((5, 15), (25, 35))
    assert segment_scores({"pair": [predicted]}, true) == (0.25, 0.25, 0.25)
    assert localisation_ap([(1, "pair", predicted)], true) == 0.25
    assert segment_scores({"pair": [((0, 10), (40, 50))]}, true) == (0, 0, 0)
    scores, truth = np.random.default_rng(0).integers(0, 9, 50) / 9, np.random.default_rng(1).random(50) < 0.3
    assert micro_ap(scores, truth, 2 * truth.sum()) == pytest.approx(average_precision_score(truth, scores) / 2)


def test_a_compilation_has_a_span_for_each_part_in_any_order_and_each_repeat(tmp_path):
    a, b, refrain = shots(1, 30), shots(2, 12), shots(3, 4)
    collection = made(tmp_path, {"a": a, "b": b, "song": torch.cat([refrain, shots(4, 5), refrain])})
    found = matches(asked(collection, a[20:26], b[:5], a[3:8], shots(5, 3), refrain, b[:5]))
    assert found.keys() == {"a", "b", "song"}
    np.testing.assert_allclose(found["a"], [[0, 5.5, 20, 25.5], [10.5, 15.5, 2.5, 7.5]], atol=0.5)
    np.testing.assert_allclose(found["b"], [[5.5, 10.5, 0, 4.5], [22.5, 27.5, 0, 4.5]], atol=0.5)
    np.testing.assert_allclose(found["song"], [[18.5, 22.5, 0, 3.5], [18.5, 22.5, 8.5, 12.5]], atol=0.5)


def test_a_still_scene_has_one_span(tmp_path):
    still = F.normalize(shots(1, 1) + 0.25 * shots(2, 40))
    np.testing.assert_allclose(
        matches(asked(made(tmp_path, {"a": still}), still[20:26]))["a"], [[0, 5.5, 20, 25.5]], atol=0.5
    )


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return made(tmp_path_factory.mktemp("large"), {"long": shots(1, 600)}, others=200)


@pytest.mark.slow
@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.integers(0, 590), st.integers(0, 200), st.sampled_from([1, 2]))
def test_a_short_copy_survives_a_long_query_a_long_video_and_the_shortlist(large, start, before, speed):
    part = shots(1, 600)[start : start + 5 * speed : speed]
    found = matches(asked(large, shots(2, before), part, shots(3, 100), shortlist=20))
    np.testing.assert_allclose(
        found.pop("long"), [[before - 0.5, before + 4.5, start - 0.5, start + 4.5 * speed]], atol=1.1
    )
    assert not found


def test_an_intro_carries_no_weight_but_many_copies_do(tmp_path):
    intro, own = shots(1, 4), shots(2, 6)
    videos = {f"episode-{at}": torch.cat([intro, shots(10 + at, 6)]) for at in range(4)}
    videos |= {f"copy-{at}": edited(torch.cat([intro, own]), 1 + at) for at in range(6)}
    collection = made(tmp_path, videos, others=10)
    assert not matches(asked(collection, intro, shots(3, 5)))
    assert asked(collection, intro).is_blank
    found = matches(asked(collection, intro, own))
    assert sorted(found) == [f"copy-{at}" for at in range(6)]
    assert [sorted(group.items) for group in find_video_duplicates(collection)[0].groups] == [sorted(found)]


def test_a_clip_that_many_compilations_have_is_still_found(tmp_path):
    videos = {f"best-of-{at}": torch.cat([shots(10 + at, 9), shots(1, 5)]) for at in range(4)}
    assert "clip" in matches(asked(made(tmp_path, videos | {"clip": shots(1, 5)}), shots(1, 5)))


@pytest.mark.parametrize("noise", [0.5, 1.3], ids=["as it is", "much edited"])
@pytest.mark.parametrize("own_seconds", [1, 6])
def test_a_title_card_that_half_the_store_has_matches_nothing(tmp_path, noise, own_seconds):
    card = shots(1, 1).expand(5, -1)
    videos = {f"episode-{at}": torch.cat([card, shots(10 + at, own_seconds)]) for at in range(20)}
    collection = made(tmp_path, videos | {"short": torch.cat([card, shots(2, 1)])})
    assert not matches(asked(collection, card, shots(3, 5), noise=noise))
    assert list(matches(asked(collection, card, shots(2, 1)))) == ["short"]


@pytest.mark.parametrize("others", [5, 20])
def test_many_copies_of_a_clip_all_match(tmp_path, others):
    collection = made(tmp_path, {f"copy-{at}": edited(shots(1, 6), 1 + at) for at in range(60)}, others)
    answer = asked(collection, shots(1, 6))
    assert sorted(answer.matches) == sorted(f"copy-{at}" for at in range(60))
    assert "60 matches" in in_words("query", answer, 0)


def test_many_copies_are_not_crowded_out_of_the_shortlist(tmp_path):
    collection = made(tmp_path, {f"copy-{at}": edited(shots(1, 6), 1 + at) for at in range(60)}, others=200)
    query = Query.of_stored(edited(torch.cat([shots(2, 200), shots(1, 6)])), torch.arange(206))
    hits = search(collection, collection.prepared(query), 0.4, top=60, shortlist=100).hits
    assert [hit.match for hit in hits] == [True] * 60


def test_a_turn_of_the_query_has_a_shortlist_of_its_own(large):
    upright, turned = (Query.of_stored(edited(x), torch.arange(6)) for x in (shots(2, 6), shots(1, 600)[301:307]))
    query = large.prepared(replace(upright, turned=(upright, turned, upright)))
    assert search(large, query, 0.4, top=3, shortlist=5).matches == ["long"]


def test_a_long_query_finds_its_parts_in_a_long_video_each_as_one_span(tmp_path):
    film = shots(1, 900)
    found = matches(asked(made(tmp_path, {"film": film}), film[500:800], shots(2, 50), film[100:105], shots(3, 9)))
    assert found.keys() == {"film"}
    np.testing.assert_allclose(found["film"], [[0, 299.5, 500, 799.5], [349.5, 354.5, 99.5, 104.5]], atol=0.6)


def test_the_threshold_keeps_its_share_of_false_alarms_beside_copies_and_is_renewed(tmp_path):
    def video(seed):
        """Few values make unrelated videos alike by chance."""
        return F.normalize(shots(seed, 4)[:, :48] + 0.02)

    videos = {f"{seed:03}": video(seed) for seed in range(80)}
    collection = made(tmp_path, videos | {f"copy-{seed}": video(seed) for seed in range(30)}, others=0)
    queries = [collection.prepared(Query.of_stored(video(seed), torch.arange(4))) for seed in range(500, 700)]
    best = np.array([search(collection, query, 1, 1).hits[0].score for query in queries])
    for share in (0.05, 0.3):
        assert np.mean(best > calibrate(collection, share).score) == pytest.approx(share, abs=0.6 * share)
    removal.remove_videos(tmp_path, [name for name in collection.videos.ids if name > "009"], False)
    threshold = calibrate(open_collection(str(tmp_path)), 0.05)
    assert threshold.score == ASSUMED
    assert "takes 19 videos" in threshold.origin


def test_bars_are_cut_only_from_both_sides():
    inner = torch.from_numpy(np.array(picture(0, 64, 36))).permute(2, 0, 1)
    assert torch.equal(without_bars(F.pad(inner, (9, 9, 14, 14), value=16)), inner)
    for kept in (inner, F.pad(inner, (0, 0, 20, 0)), 0 * inner):
        assert torch.equal(without_bars(kept), kept)


@pytest.mark.parametrize("writes", range(5))
def test_a_removal_that_is_killed_leaves_each_video_whole_or_gone(tmp_path, monkeypatch, writes):
    features = clips(50)
    first, *_, last = features
    store, writer = write_store(tmp_path, features), ShardWriter(tmp_path, 9)
    for entry in (StoredVideo(first, "newer"), StoredVideo(f"{last}#1", "", last)):
        writer.add(Stored(entry, features[last], torch.arange(len(features[last]))))
        writer.flush()
    features[first], rewrite, left = features[last], removal.rewrite_shard, iter(range(writes))
    monkeypatch.setattr(removal, "rewrite_shard", lambda *arguments: (next(left), rewrite(*arguments)))
    with pytest.raises(StopIteration) if writes < 4 else np.errstate():
        removal.remove_videos(store, [first, last], False)
    videos = open_store(store)
    assert all(torch.equal(videos.frames(x), features[videos.ids[x]]) for x in videos.without_copies())
    assert set(features) - {first, last} <= set(videos.ids)
    monkeypatch.undo()
    if writes < 4:
        removal.remove_videos(store, [first, last], False)
    assert set(open_store(store).ids) == set(features) - {first, last}


def run(script, *flags):
    return Forked(script, flags).wait()


def black(seconds):
    return [Image.new("RGB", (64, 48))] * 4 * seconds


@pytest.fixture(scope="module")
def home(resnet_run, tmp_path_factory):
    """videos/ and their store/. Do not change it."""
    folder = tmp_path_factory.mktemp("copies")
    for seed in range(5):
        write_video(folder / "videos" / f"{seed}.mp4", black(3) + scenes(100 * seed, 5))
    write_video(folder / "videos" / ODD, [ImageOps.posterize(x, 6) for x in scenes(1, 4)])
    flags = f"--data {folder / 'videos'} --output-dir {folder / 'store'} --weights {resnet_run} --image-size 32"
    run("extract_video_features", *flags.split()).succeeded()
    return folder


def test_many_queries_each_get_an_answer_in_words_json_and_a_page(home, tmp_path):
    bars = [ImageOps.expand(ImageOps.mirror(x), (0, 12)) for x in black(3) + scenes(201, 3) + black(3)]
    queries = {"padded.mp4": bars, "black.mp4": black(2), "new.mp4": scenes(900, 4), "still.mp4": scenes(303, 1)[:1]}
    for name, frames in queries.items():
        write_video(tmp_path / "in" / name, frames)
    (tmp_path / "in" / "broken.mp4").touch()
    flags = "--data", home / "store", "--json", tmp_path / "a.json", "--html", tmp_path / "a.html"
    flags += "--threshold", "0.6"  # The assumed one suits a trained backbone.
    output = run("search_videos", *flags, "--query", tmp_path / "in", "0.mp4")
    output.refused("1 of the 6 queries got no answer", "broken.mp4")
    for words in ("new.mp4: no match", "black.mp4: no match. It shows only blank"):
        assert words in output.output
    assert not any(folder.name in Page(tmp_path / "a.html").text for folder in (home, tmp_path))
    found = {os.path.basename(x["query"]): x for x in json.loads((tmp_path / "a.json").read_text()) if x["match"]}
    assert {name: x["video"] for name, x in found.items()} == {
        "padded.mp4": "2.mp4",
        "still.mp4": "3.mp4",
        "0.mp4": ODD,
    }
    (span,) = found["padded.mp4"]["spans"]
    assert (span["query_span"], span["video_span"]) == ([3, 6], pytest.approx([4, 7], abs=0.8))
    assert (Page(tmp_path / "a.html").pictures(), ODD in Page(tmp_path / "a.html").text) == (6, True)

    run("search_videos", *flags, "--query", tmp_path / "in/padded.mp4", "--similarity", "cosine").succeeded()
    hits = json.loads((tmp_path / "a.json").read_text())
    assert [x["video"] for x in hits if x["match"]] == ["2.mp4"]
    assert list(hits[0]) == ["video", "score", "video_span", "query_span", "match", "spans"]
    (tmp_path / "mine.html").write_text("<p>mine")
    run("search_videos", *flags[:2], "--query", "0.mp4", "--html", tmp_path / "mine.html").refused("--html", "exists")


def test_duplicates_and_a_store_that_shrinks_to_one_video_and_to_none(home, tmp_path):
    flags = "--json", tmp_path / "a.json", "--html", tmp_path / "a.html"
    run("find_duplicates", "--data", home / "store", *flags).succeeded()
    assert json.loads((tmp_path / "a.json").read_text()) == [{"items": ["0.mp4", ODD], "keep": "0.mp4"}]
    assert (Page(tmp_path / "a.html").pictures(), ODD in Page(tmp_path / "a.html").text) == (2, True)
    run("find_duplicates", "--data", home / "videos").refused("extract_video_features.py")

    store, videos = (shutil.copytree(home / name, tmp_path / name) for name in ("store", "videos"))
    (store / "store.json").write_text((store / "store.json").read_text().replace(str(home), str(tmp_path)))
    videos.rename(tmp_path / "unmounted")
    removal.remove_videos(store, [], True)
    assert len(open_store(store)) == 6
    (tmp_path / "unmounted").rename(videos)
    for name in (ODD, "1.mp4", "2.mp4"):
        (videos / name).unlink()
    assert (
        "Removed 5 of the 6"
        in run("remove_videos", "--data", store, "--missing", "--videos", "3.mp4", videos / "4.mp4").output
    )
    assert (
        "1 match: 0.mp4" in run("search_videos", "--data", store, "--query", home / "videos" / ODD).succeeded().output
    )
    output = run("search_videos", "--data", store, "--query", "0.mp4").succeeded().output
    assert "which is assumed" in output
    assert "no match, as the store has no other video" in output
    assert "No duplicates" in run("find_duplicates", "--data", store, *flags).succeeded().output
    removal.remove_videos(store, ["0.mp4"], False)
    assert not list(store.rglob("shard-*"))
    with pytest.raises(UserError, match="holds no videos"):
        open_collection(str(store))


def test_a_turned_copy_matches_as_a_file_and_as_a_stored_video(home, tmp_path):
    store = shutil.copytree(home / "store", tmp_path / "store")
    turned = [x.transpose(Image.Transpose.ROTATE_270) for x in scenes(301, 3)]
    file = write_video(tmp_path / "more" / "turned.mp4", turned)

    def best(name):
        collection = open_collection(str(store))
        query, stored = open_query(name, collection)
        hit = search(collection, query, 0.6, 1, skipped=stored).hits[0]
        return hit.video, hit.match, hit.video_span

    assert best(str(file)) == ("3.mp4", True, pytest.approx((4, 7), abs=0.8))
    extract(file, store).succeeded()
    assert best("more/turned.mp4") == ("3.mp4", True, pytest.approx((4, 7), abs=0.8))


def test_evaluation_gives_the_micro_ap_of_all_pairs(tmp_path):
    features = clips(12)
    run(
        "evaluate_retrieval", "--data", write_store(tmp_path / "s", features), "--json", tmp_path / "a.json"
    ).succeeded()
    vectors, groups = F.normalize(torch.stack([x.float().sum(0) for x in features.values()])), np.arange(12) // 4
    others = ~np.eye(12, dtype=bool)
    wanted = average_precision_score(
        (groups[:, None] == groups)[others], (vectors @ vectors.T).numpy()[others].round(5)
    )
    assert json.loads((tmp_path / "a.json").read_text())["micro_AP"] == pytest.approx(100 * wanted, abs=0.01)
