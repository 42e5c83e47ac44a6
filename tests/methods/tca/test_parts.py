import pickle
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.videos import WIDTH, clips, write_hdf5, write_store
from torch.testing import assert_close

from ssl_models import UserError
from ssl_models.core.randomness import hash_keys
from ssl_models.core.settings.command_line import parse_config
from ssl_models.data.loading.broken import BrokenFiles
from ssl_models.data.loading.loader import load_batches
from ssl_models.methods.tca.config import RECIPES, ContrastConfig, TcaConfig
from ssl_models.methods.tca.encoders import create_encoder
from ssl_models.methods.tca.loss import ContrastiveLoss
from ssl_models.methods.tca.model import Tca
from ssl_models.methods.tca.pairs.batches import unpack
from ssl_models.methods.tca.pairs.draws import Windows, distinct_draws
from ssl_models.methods.tca.pairs.training_data import open_pair_data
from ssl_models.methods.tca.spec import DEFAULT_SIZES, EncoderSpec
from ssl_models.training.updates.adasum import adasum
from ssl_models.video.extraction.whitening import fit_to_videos
from ssl_models.video.features.names import Names
from ssl_models.video.features.packing import pack_padded
from ssl_models.video.features.videos import VideosInMemory
from ssl_models.video.relations.sources import open_relations
from ssl_models.video.retrieval import scoring
from ssl_models.video.retrieval.embedding import VideoEmbedder
from ssl_models.video.retrieval.protocols import open_protocol
from ssl_models.video.retrieval.similarity import similarities

CPU, YES = torch.device("cpu"), torch.tensor(True)
SMALL = {"feedforward_width": 8, "output_width": 16, "clusters": 3, "dropout": 0, "identity_start": False}
KINDS = ["cosine", "chamfer", "symmetric_chamfer"]


def small(kind):
    torch.manual_seed(0)
    sizes = {name: SMALL.get(name, value) for name, value in DEFAULT_SIZES[kind].items()}
    return create_encoder(EncoderSpec(encoder=kind, frame_width=WIDTH, **sizes))


def parse(line):
    return parse_config(TcaConfig, line.split(), RECIPES, "")


@pytest.mark.parametrize("kind", DEFAULT_SIZES)
@given(lengths=st.lists(st.integers(1, 7), min_size=3, max_size=5), training=st.booleans())
def test_padding_changes_no_embedding_even_while_training(kind, lengths, training):
    encoder, lengths = small(kind).double().train(training), torch.tensor(lengths)
    frames = torch.randn(len(lengths), 12, WIDTH)
    spoiled = frames.masked_fill((torch.arange(12) >= lengths[:, None])[..., None], torch.nan)
    assert_close(encoder(spoiled, lengths), vectors := encoder(frames[:, :7], lengths))
    if not training:
        assert_close(encoder(frames[:1, : lengths[0]], lengths[:1]), vectors[:1])


@pytest.mark.parametrize("encoder", [None, "transformer", "gru", "netvlad"])
@pytest.mark.parametrize("kind", KINDS)
def test_videos_of_1_5_and_400_frames_score_alike_together_and_alone(encoder, kind):
    embed, videos = (
        VideoEmbedder(encoder and small(encoder), CPU),
        [torch.randn(length, WIDTH) for length in (1, 5, 400)],
    )
    alone = [[similarities(embed([a]), embed([b]), kind).item() for b in videos] for a in videos]
    assert_close(similarities(embed(videos), embed(videos), kind), torch.tensor(alone))
    assert_close(torch.tensor(alone).diagonal(), torch.ones(3))


@pytest.mark.parametrize("kind", KINDS)
def test_small_blocks_of_queries_give_the_same_map(kind, monkeypatch):
    protocol = open_protocol("folders", VideosInMemory("made", clips(20)), "--pairs")
    whole = scoring.score(protocol, VideoEmbedder(None, CPU), kind, BrokenFiles(0))
    monkeypatch.setattr(scoring, "SCORES_AT_ONCE", 70)
    assert scoring.score(protocol, VideoEmbedder(None, CPU), kind, BrokenFiles(0)) == whole
    assert 30 < whole["mAP"] < 100


def test_ties_go_by_id():
    protocol = open_protocol(
        "folders", VideosInMemory("made", dict.fromkeys(["z/1", "z/2", "a"], torch.ones(1, 4))), ""
    )
    assert scoring.score(protocol, VideoEmbedder(None, CPU), "cosine", BrokenFiles(0))["mAP"] == 50


def test_a_bank_of_10_wraps_around_and_keeps_the_newest():
    def held(model):
        return sorted(model.bank[:, 0].tolist()), sorted(model.bank_families.tolist())

    def keys(first, count):
        numbers = torch.arange(first, first + count)
        return numbers[None, :, None].expand(-1, -1, WIDTH).float(), numbers[None]

    model = Tca(small("transformer"), ContrastiveLoss(name="infonce", temperature=1), 10, 0.9)
    storage = model.bank.data_ptr()
    for step in range(4):
        model.remember(*keys(4 * step, 4), step, YES)
    assert held(model) == ([*range(6, 16)],) * 2
    model.remember(*keys(100, 16), 4, YES)
    model.remember(*keys(200, 16), 5, ~YES)
    model.remember(torch.full((1, 4, WIDTH), torch.nan), torch.zeros(1, 4), 6, YES)
    assert held(model) == ([*range(106, 116)],) * 2
    assert model.bank.data_ptr() == storage
    assert not list(model.buffers())


def test_an_anchors_relatives_in_the_bank_are_no_negatives():
    model = Tca(small("transformer"), ContrastiveLoss(name="infonce", temperature=0.1), 2, 0.9)
    videos = pack_padded(torch.randn(1, 3, WIDTH), torch.tensor([3]))
    model.remember(model.encode_keys(videos).expand(1, 2, -1), torch.tensor([[7, 7]]), 0, YES)
    losses = [model(videos, videos, torch.tensor([family]), YES[None])["loss"].item() for family in (7, 8)]
    assert losses == pytest.approx([0, np.log(3)], abs=1e-5)


def test_negatives_are_distinct_and_uniform():
    drawn = distinct_draws(hash_keys(np.arange(4000)), 3, 5)
    counts = Counter(map(frozenset, drawn.tolist()))
    assert {len(chosen) for chosen in counts} == {3}
    assert len(counts) == 10
    assert 330 < min(counts.values()) < max(counts.values()) < 470


def test_every_window_is_drawn_the_last_one_too():
    lengths, frames = Windows(longest=4, scattered=False)(np.array([6, 3] * 50), hash_keys(np.arange(100)))
    assert lengths.tolist() == [4, 3] * 50
    assert set(map(tuple, frames.reshape(50, 7))) == {(*range(x, x + 4), 0, 1, 2) for x in range(3)}
    scattered = Windows(longest=4, scattered=True)(np.array([6, 3] * 50), hash_keys(np.arange(100)))[1].reshape(50, 7)
    assert len(set(map(tuple, scattered[:, :4]))) > 40
    assert (scattered[:, 4:] == [0, 1, 2]).all()


@pytest.mark.parametrize("flags", ["", "--random-frames"])
def test_hdf5_with_any_workers_and_a_store_on_the_device_give_the_same_batches(tmp_path, flags):
    features = clips(24)
    features["g01/v005.mp4"][1, 2] = torch.nan
    places = [write_hdf5(tmp_path / "features.h5", features)] * 2 + [write_store(tmp_path / "store", features)]
    found = []
    for place, workers, on_device in zip(places, (0, 2, 0), (False, False, True), strict=True):
        data, _ = open_pair_data(parse(f"--data {place} --max-frames 4 --negatives 5 {flags}"))
        resident, requests = data.on_device(on_device, CPU), [(x, hash_keys(x)) for x in np.arange(24).reshape(3, 8)]
        batches = list(load_batches(data.reader, requests, workers, CPU))
        assert {name.split()[0] for batch in batches for name in batch.broken} == {"g01/v005.mp4"}
        found.append([unpack(batch, resident, 4) for batch in batches])
    assert_close(found[1:], found[:1] * 2, rtol=0, atol=0)
    assert found[0][2].families.tolist() == [4] * 4 + [5] * 4


def test_whole_groups_are_held_out(tmp_path):
    data, _ = open_pair_data(parse(f"--data {write_store(tmp_path, clips(120))} --holdout-share 0.25"))
    held = data.evaluation.database
    assert (len(held), len(data.train), data.epoch_samples) == (32, 88, 88)
    assert not set(held // 4) & set(data.train // 4)


def test_adasum_adds_orthogonal_changes_and_averages_equal_ones():
    a, b, zero = torch.tensor([[3.0, 0], [0, 2], [0, 0]])
    for rows, wanted in [((a, b), a + b), ((a, a), a), ((a, zero), a), ((a, a, b), a + b), ((a, b, b, a), a + b)]:
        assert_close(adasum(torch.stack(rows)), wanted)
    assert_close(adasum(torch.stack([a, a + b])), a / 2 + (1 - 9 / 26) * (a + b))


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("x/a.1.mp4", 0),
        ("X\\A.2.MP4", 1),
        ("a.2", 1),
        ("/data/videos/y/a.1.mp4", 2),
        ("7", 3),
        ("b.mp4", None),
        ("z/a.1.mp4", None),
    ],
)
def test_names_as_people_write_them(name, wanted):
    names = Names(["x/a.1.mp4", "x/a.2.mp4", "y/a.1.mp4", "007.avi", "b.avi"])
    assert names.find(name) == wanted
    with pytest.raises(UserError, match="may be"):
        names.find("a.1")


def relations_in(tmp_path, text, encoding="utf-8"):
    (tmp_path / "labels.csv").write_bytes(text.encode(encoding))
    videos = VideosInMemory("made", dict.fromkeys(["1.mp4", "2.mp4", "a b.mp4", "c.mp4"], torch.ones(1, 1)))
    return open_relations(str(tmp_path / "labels.csv"), videos)


@pytest.mark.parametrize(
    ("text", "groups", "absent"),
    [
        ("1.mp4,c.mp4\n2.mp4,a b.mp4\ngone.mp4,c.mp4", [(0, 3), (1, 2)], 1),
        ("My pairs\r\n\r\nMatch;Query\r\nC;1\r\n;\r\n'A B';2\r\n".replace("'", '"'), [(0, 3), (1, 2)], 0),
        ("a\tb\tLabel\n1.mp4\tc.mp4\t1.0E+00\n2.mp4\tc.mp4\t0", [(0, 3)], 0),
        ("1.mp4,Cats\nc.mp4,cats.\n2.mp4,dogs\na b.mp4,", [[0, 3]], 0),
        ("Group,notes,Video\n1,x,1\n1,y,c\n2,z,2\n2,,a b", [[0, 3], [1, 2]], 0),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_csv_files_of_pairs_or_groups(tmp_path, text, groups, absent, encoding):
    relations = relations_in(tmp_path, text, encoding)
    assert (relations.groups, len(relations.absent)) == (groups, absent)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,y\nz,w", "names none of the videos"),
        ("c.mp4,x,y\na b.mp4,x,z", "which column holds the groups"),
        ("1.mp4,c.mp4,yes\n2.mp4,c.mp4,no", "Column 3 .* may say which pairs are related"),
        ("c.mp4,x\na b.mp4,y", "no two videos"),
    ],
)
def test_csv_files_that_are_unclear(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        relations_in(tmp_path, text)


def test_an_annotation_runs_no_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "sprung").touch, ()

    videos = VideosInMemory("made", clips(4))
    for content, message in [
        ({"negs": Trap()}, "nothing in it was run"),
        ({"video_pairs": []}, "lacks the entry 'negs'"),
    ]:
        (tmp_path / "vcdb.pickle").write_bytes(pickle.dumps(content))
        with pytest.raises(UserError, match=message):
            open_relations(str(tmp_path / "vcdb.pickle"), videos)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("count", [1, 3])
def test_whitening_a_tiny_collection_keeps_like_frames_alike(count):
    torch.manual_seed(0)
    common, looks = torch.rand(200), 0.3 * torch.randn(4, 200)
    videos = [common + look + 0.05 * torch.randn(5, 200) for look in looks]
    whiten = fit_to_videos(VideosInMemory("made", {str(x): videos[x] for x in range(count)}), 128, CPU)
    copy = whiten(videos[0] + 0.1 * torch.randn(5, 200))
    own, other = ((copy @ whiten(video).T).amax(1).mean() for video in (videos[0], videos[3]))
    assert own > 0.6
    assert own > other + 0.2


def test_many_noisy_copies_of_one_video_stay_alike_when_whitened():
    torch.manual_seed(0)
    videos = torch.rand(200) + 0.3 * torch.randn(21, 1, 200) + 0.15 * torch.randn(21, 5, 200)
    copies = videos[0] + 0.12 * torch.randn(60, 5, 200)
    named = {f"{number:02}": frames for number, frames in enumerate([*copies, *videos[1:]])}
    whiten = fit_to_videos(VideosInMemory("made", named), 128, CPU)
    assert (whiten(copies[1]) * whiten(copies[2])).sum(1).mean() > 0.6


def test_settings_that_would_do_nothing_or_harm(tmp_path):
    assert parse("--config vcdb_fork --data x --loss circle_paper").contrast.temperature is None
    (tmp_path / "images.yaml").write_text("canvas_size: 64")
    for line, message in [
        ("--loss circle_paper --temperature 0.07", "must be 1"),
        ("--loss infonce --gamma 3", "only applies"),
        ("--momentum 1", "below 1"),
        (f"--config {tmp_path / 'images.yaml'}", "not a setting"),
    ]:
        with pytest.raises(UserError, match=message):
            parse(f"--data x {line}")


def test_a_subclass_changes_the_loss():
    class Aligning(Tca):
        def loss(self, queries, keys, families, is_first_row):
            return {"loss": (queries - keys).square().sum()}

    model = Aligning.from_config(small("transformer"), ContrastConfig(loss="infonce", temperature=1, bank_size=4))
    videos = pack_padded(torch.randn(2, 3, WIDTH), torch.tensor([3, 2]))
    outputs = model.eval()(videos, videos, torch.arange(2), torch.tensor([True, False]))
    assert outputs.keys() == {"loss"}
    assert outputs["loss"].item() == pytest.approx(0, abs=1e-10)
