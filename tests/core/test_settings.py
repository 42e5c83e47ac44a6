import pytest

from ssl_models.core.errors import UserError
from ssl_models.core.settings.command_line import parse_config
from ssl_models.core.settings.training import RunConfig
from ssl_models.methods.clove.config import RECIPES, CloveConfig
from ssl_models.training.plan import make_plan


def parse(line):
    return parse_config(CloveConfig, line.split(), RECIPES, "")


@pytest.fixture
def parse_file(tmp_path):
    def parse_text(text, encoding="utf-8"):
        (tmp_path / "recipe.yaml").write_bytes(text.encode(encoding))
        return parse(f"--config {tmp_path / 'recipe.yaml'}")

    return parse_text


def test_flags_beat_the_recipe_which_beats_the_defaults():
    config = parse("--config imagenet_50ep --data x --batch_size=512 --max-steps 7")
    assert (config.run.batch_size, config.views.global_crop_area, config.views.local_crops) == (512, (0.24, 1), 6)
    assert (config.run.epochs, config.run.max_steps) == (None, 7)


@pytest.mark.parametrize(
    ("flags", "value"),
    [
        ("", True),
        ("--no-small-stem", False),
        ("--small-stem None", None),
        ("--no-small-stem --small_stem --seed 1", True),
    ],
)
def test_a_switch_that_may_be_unset(flags, value):
    assert parse(f"--config cifar10 {flags}").backbone.small_stem is value


def test_a_limit_for_one_device_replaces_a_saved_accumulation(tmp_path):
    (tmp_path / "config.yaml").write_text("data: x\nbatch_size: 64\ngradient_accumulation_steps: 1")
    config = parse(f"--config {tmp_path / 'config.yaml'} --max-batch-per-device 16")
    assert make_plan(config.run, 100, processes=1).micro_batch_size == 16


def test_the_demo_applies_only_without_data():
    assert (parse("").data.data, parse("").views.image_size) == ("builtin:digits", 32)
    assert parse("--image-size 224").views.image_size == parse("--data x").views.image_size == 224


@pytest.mark.parametrize(("epochs", "decay"), [(50, 1e-5), (200, 2e-5), (400, 2e-5)])
def test_the_published_recipes(epochs, decay):
    config = parse(f"--config imagenet_{epochs}ep --data x")
    plan = make_plan(config.run, 1_281_167, processes=4)
    assert (plan.micro_batch_size, plan.accumulation_steps, plan.total_steps) == (256, 2, 625 * epochs)
    assert (config.optimizer.base_learning_rate, config.optimizer.weight_decay) == (1, decay)


@pytest.mark.parametrize(("image_size", "local_size"), [(224, 96), (128, 56), (64, 24), (32, 16)])
def test_local_crops_follow_the_image_size(image_size, local_size):
    assert parse(f"--data x --image-size {image_size}").views.local_size == local_size


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_as_people_write_it(parse_file, encoding):
    text = (
        "---\r\n# My run\r\n\r\nData: 2024\r\nweight-decay: 1e-4\r\nmax_steps: 1e4\r\nbatch_size: '1_024'\r\n"
        "optimizer: SGD\r\nsmall_stem: Yes\r\nglobal_crop_area: (0.3, 1)\r\ngradient_compression: off\r\nweights:\r\n"
    )
    flags = "--data 2024 --weight-decay 0.0001 --max-steps 10000 --batch-size 1024 --optimizer sgd --small-stem True"
    assert parse_file(text, encoding) == parse(f"{flags} --global-crop-area 0.3 1")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epochs: 3\nbatchsize: 4", "line 2: 'batchsize' is not a setting. Did you mean batch_size"),
        ("epochs: 2.5", "epochs must be a whole number"),
        ("momentum: 0,9", "momentum must be a number"),
        ("epochs: 3\nEpochs: 4", "set twice"),
        ("run:\n  epochs: 3", "Settings are flat"),
        ("epochs:3", "a space after the colon"),
        ("epochs: [3", "not valid YAML"),
        ("momentum: 2", "--momentum is 2.0"),
        ("momentum: nan", "--momentum is nan"),
        ("attention_temperature: 0.1", "only applies with --attention normalized"),
        ("format_version: 99", "Upgrade ssl_models"),
        ("#" * 2**21, "larger than"),
    ],
    ids=lambda value: value[:30],
)
def test_yaml_mistakes_name_their_cause(parse_file, text, message):
    with pytest.raises(UserError, match=message):
        parse_file(text)


@pytest.mark.parametrize(
    ("settings", "samples", "processes", "message"),
    [
        ({"batch_size": 9}, 64, 2, "multiple of 2, such as 10"),
        ({"batch_size": 128}, 64, 1, "only 64 images"),
        ({"batch_size": 8, "gradient_accumulation_steps": 8}, 64, 1, "one of: 1, 2, 4\\."),
        ({"epochs": 1, "max_steps": 1}, 64, 1, "Keep one"),
        ({}, 1, 1, "at least 2"),
        ({}, None, 1, "--streaming needs --max-steps"),
    ],
)
def test_plans_that_cannot_work(settings, samples, processes, message):
    with pytest.raises(UserError, match=message):
        make_plan(RunConfig(**settings), samples, processes)


@pytest.mark.parametrize("processes", [1, 2, 8, 64])
def test_hardware_changes_neither_batch_nor_schedule(processes):
    plan = make_plan(RunConfig(batch_size=2048), 10_000, processes)
    assert (plan.micro_batch_size * plan.accumulation_steps * processes, plan.total_steps) == (2048, 400)
    assert plan.micro_batch_size == min(256, 2048 // processes)
