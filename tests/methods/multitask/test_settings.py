import logging

import pytest

from ssl_models import UserError
from ssl_models.backbones.spec import BackboneSpec
from ssl_models.core.settings.command_line import parse_config
from ssl_models.dense.tasks import BENCHMARKS, parse_tasks
from ssl_models.methods.multitask.config import RECIPES, DenseOptimizerConfig, MultiTaskConfig
from ssl_models.methods.multitask.network_settings import network_spec
from ssl_models.methods.multitask.schedules import learning_rates
from ssl_models.training.plan import Plan

THEIRS = """
dataset: nyud
arch: tc
task_dict: {semseg: 1, depth: 3, normals: 0, edge: 0}
backbone:
  backbone_type: adapter_swin_t
  pretrained: True
  adapter_module: MixTaskAdapter
  down_ratio: 4
  reduction_ratio: 2
decoder: {decoder_type: task_gate_decoder, task_ind_dim: 64, task_embed_dim: 16}
head: {head_type: transpose}
tr_batch: 2
val_batch: 4
nworkers: 4
optimizer: adamw
lr: 1e-4
weight_decay: 1e-4
grad_clip: 0
scheduler: cosine
warmup_epochs: 10
max_epochs: 500
max_iters: 0
eval_freq: 10
results_dir: ./results/
"""


def parse(line):
    return parse_config(MultiTaskConfig, line.split(), RECIPES, "")


@pytest.fixture
def parse_file(tmp_path):
    def parse_text(text, flags="--data x"):
        (tmp_path / "mine.yml").write_text(text)
        return parse(f"--config {tmp_path / 'mine.yml'} {flags}")

    return parse_text


def test_the_authors_file_is_our_recipe(parse_file, caplog):
    caplog.set_level(logging.INFO, "ssl_models")
    flags = "--tasks semseg:weight=1.0 depth:weight=3.0 --seed 0 --num-workers 4 --output-dir results/mine"
    parts = "--prompts 0 --adapter mix --down-ratio 4 --reduction-ratio 2 --decoder gate --head transpose"
    assert parse_file(THEIRS) == parse(
        f"--config nyud_tit --data x {flags} {parts} --task-vector-size 64 --task-map-channels 16"
    )
    assert "tr_batch 2 is the share of each of 4 processes, so --batch-size is 8" in caplog.text


@pytest.mark.parametrize(
    ("epochs", "wanted"), [(0, (None, 4000, None)), (30, (30, None, 4000))], ids=["by steps", "by epochs"]
)
def test_the_authors_poly_schedule(parse_file, epochs, wanted):
    text = THEIRS.replace("cosine", "poly").replace("max_iters: 0", "max_iters: 4000").replace("clip: 0", "clip: 2.5")
    config = parse_file(text.replace("500", str(epochs)))
    assert (config.run.epochs, config.run.max_steps, config.optimizer.decay_steps) == wanted
    assert (config.optimizer.warmup_epochs, config.run.max_gradient_norm) == (0, 2.5)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("arch: tc", "arch: md", "multi-decoder encodes once"),
        ("task_gate_decoder, task_ind_dim: 64, task_embed_dim: 16", "fusion", "needs --decoder prompt or gate"),
        ("cosine", "poly", "max_iters above 0"),
        ("max_epochs: 500", "max_epochs: 0", "max_epochs above 0"),
        ("task_ind_dim", "task_int_dim", "line 11: .*Did you mean task_ind_dim"),
        ("MixTaskAdapter", "Adapter", "--reduction-ratio is 2, but it only applies with --adapter mix"),
        ("normals: 0", "sal: 1", "line 4: .*semseg, normals, edge, depth"),
        ("tr_batch: 2", "tr_batch: 2\nbatch_size: 4", "also sets"),
        ("lr: 1e-4", "lr: fast", "line 17: learning_rate must be a number"),
    ],
)
def test_what_the_authors_program_would_crash_on(parse_file, old, new, message):
    with pytest.raises(UserError, match=message):
        parse_file(THEIRS.replace(old, new))


def test_a_benchmarks_recipe_does_not_run_on_the_demo(parse_file):
    with pytest.raises(UserError, match=r"for nyud\. Add --data"):
        parse_file(THEIRS, "")


@pytest.mark.parametrize(
    "text",
    [
        "tasks:\n  Rooms: {Classes: 13, ignore-value: 0}\n  depth:\n    scale: 1e-4\n    loss_weight: 2\n  normals:",
        "tasks:\n- {name: Rooms, kind: segmentation, num_classes: 13, ignore: 0}\n"
        "- depth: {scale: 0.0001, weight: 2}\n- normals: Normals",
        "tasks: Rooms:classes=13,ignore=0 depth:scale=1/10000,weight=2, normals",
        "tasks: ['Rooms:classes=13,ignore=0', 'depth:scale=1e-4,weight=2', normals]",
    ],
)
def test_tasks_as_people_write_them(parse_file, text):
    wanted = parse_tasks(["Rooms:classes=13,ignore=0", "depth:scale=1e-4,weight=2", "normals"])
    assert parse_tasks(parse_file(text).data.tasks) == wanted == parse_tasks(map(str, wanted))


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        ("rooms", "give its kind"),
        ("depth:classes=3", "no option of the kind depth"),
        ("depth:scale=0,001", "OPTION=VALUE"),
        ("depth:scale=-1", "above 0"),
        ("depth:scale=nan", "above 0"),
        ("a:classes=2.5", "whole number"),
        ("depth Depth", "twice"),
        ("../depth", "cannot name a task"),
    ],
)
def test_mistakes_in_tasks(texts, message):
    with pytest.raises(UserError, match=message):
        parse_tasks(texts.split())


def test_a_benchmark_decides_how_its_labels_are_read():
    known = BENCHMARKS["nyud"].tasks
    assert parse_tasks(map(str, known.values()), known) == tuple(known.values())
    with pytest.raises(UserError, match="files decide classes"):
        parse_tasks(["semseg:classes=13"], known)


def test_a_flag_displaces_what_followed_from_the_recipes_choice(parse_file):
    assert parse_file(THEIRS, "--data x --architecture pgt").network.parts()["adapter"] == "none"
    assert parse_file(THEIRS, "--data x --architecture tit").network.down_ratio == 4
    mine = parse_file(THEIRS, "--data x --weights run --eval-every-steps 5")
    assert (mine.encoder.pretrained, mine.encoder.backbone, mine.monitor.eval_every_epochs) == (None, None, None)
    assert parse_file("image_size: 448x576").views.image_size == (448, 576)


def test_the_decoders_heads_divide_its_width():
    def heads(flags):
        config = parse(f"--data x --architecture pgt {flags}")
        return network_spec(config, BackboneSpec(name="swin_base_patch4_window7_224"), (), (64, 64))[0].decoder_heads

    assert heads("") == (8, 4)
    with pytest.raises(UserError, match="divides the decoder's width, 128"):
        heads("--decoder-heads 6 3")


def test_poly_warms_up_and_may_end_later_than_the_run():
    plan = Plan(batch_size=2, accumulation_steps=1, processes=1, steps_per_epoch=4, total_steps=8)
    rate = learning_rates(DenseOptimizerConfig(learning_rate=1, warmup_epochs=1, decay_steps=16), plan)
    assert [rate(step)["learning_rate"] for step in (0, 7)] == pytest.approx([0.25, (9 / 16) ** 0.9])
    with pytest.raises(UserError, match="--decay-steps is 7"):
        learning_rates(DenseOptimizerConfig(decay_steps=7), plan)
