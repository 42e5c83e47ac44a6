"""A flag of an original program, or a mistyped one, gets a short message that names ours."""

import pytest
from support.processes import ROOT
from support.scripts import SCRIPTS, config_class, parse

from ssl_models.core.errors import UserError
from ssl_models.core.settings.fields import flag_types
from ssl_models.core.settings.keywords import config_from_keywords
from ssl_models.core.settings.original_options import PROGRAMS
from ssl_models.core.settings.unknown_names import explain_flag, settings_named_in

BY_PROGRAM = pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.script)


def script_named(name):
    return ROOT / "scripts" / f"{name}.py"


@BY_PROGRAM
def test_the_advice_names_only_flags_that_its_script_has(program):
    settings = {*flag_types(config_class(script_named(program.script))), "config"}
    for option, advice in program.advice.items():
        assert set(settings_named_in(advice)) <= settings, option


@BY_PROGRAM
def test_a_program_belongs_to_one_script_which_refuses_all_its_options(program):
    assert [script.stem for script in SCRIPTS if program.is_for(flag_types(config_class(script)))] == [program.script]
    cls = config_class(script_named(program.script))
    for option in program.advice.keys() - program.short_options.values():
        for spelling in (option, option.replace("_", "-")):
            assert explain_flag(cls, f"--{spelling}", "1").endswith(program.advice[option])
    for short, option in program.short_options.items():
        assert explain_flag(cls, f"-{short}", "1").endswith(program.advice[option])


@pytest.mark.parametrize(
    ("script", "flags", "wanted"),
    [
        ("pretrain_barlow_twins", "--lambd 0.005", ["--lambd", "Barlow Twins", "Use --off-diagonal-weight."]),
        ("train_tca", "--moco_k=4096", ["--moco_k ", "--bank-size"]),
        ("train_tca", "--moco-k 4096 -bs 64", ["--bank-size", "--batch-size", "number of processes"]),
        ("pretrain_clove", "--crop 0.2", ["another meaning", "--global-crop-area"]),
        ("pretrain_clove", "--arch resnet50", ["--backbone"]),
        ("pretrain_clove", "--auto-resume", ["always resumes"]),
        ("train_multitask", "--arch tc", ["--architecture"]),
        ("evaluate_retrieval", "--model_path a.pth", ["--weights"]),
        ("pretrain_vicreg", "--base-lr 1", ["--base-learning-rate"]),
        ("pretrain_clove", "--lr 1", ["Did you mean", "--base-learning-rate"]),
        ("pretrain_clove", "--lambd 1", ["pretrain_barlow_twins.py", "--off-diagonal-weight"]),
        ("pretrain_clove", "--batchsize 8", ["Did you mean --batch-size"]),
        ("pretrain_clove", "-epochs 8", ["--epochs"]),
        ("pretrain_clove", "--confg demo", ["Did you mean --config"]),
        ("export_weights", "--wieghts a", ["Did you mean --weights"]),
        ("pretrain_clove", "--xyzzy", ["--help-all"]),
    ],
)
def test_an_unknown_flag_gets_one_line(script, flags, wanted, capsys):
    with pytest.raises(SystemExit) as stop:
        parse(script_named(script), flags.split())
    message = capsys.readouterr().err
    assert stop.value.code == 2
    assert [words for words in wanted if words not in message] == []
    assert len(message.splitlines()) == sum(word.startswith("-") for word in flags.split())


def test_values_that_begin_with_a_dash_and_our_own_crop_are_no_unknown_flags():
    config = parse(
        script_named("pretrain_clove"), ["--data=-photos", "--nodata", "-1e4", "--crop", "centre", "--no_colour"]
    )
    assert (config.data.data, config.data.pixels.nodata, config.monitor.crop) == ("-photos", -1e4, "centre")


@pytest.mark.parametrize(
    ("script", "name", "wanted"),
    [
        ("train_tca", "moco_k", "Use bank_size"),
        ("pretrain_barlow_twins", "lambd", "Use off_diagonal_weight"),
        ("pretrain_clove", "crop", "use global_crop_area"),
        ("train_multitask", "wandb_name", "Use wandb_project"),
    ],
)
def test_a_keyword_and_a_key_get_the_same_advice(script, name, wanted, tmp_path):
    with pytest.raises(UserError, match=f"^{name} .*{wanted}"):
        config_from_keywords(config_class(script_named(script)), {name: 0.5}, None)
    (tmp_path / "theirs.yaml").write_text(f"epochs: 1\n{name}: 0.5")
    with pytest.raises(UserError, match=f"line 2: '{name}' .*{wanted}"):
        parse(script_named(script), ["--config", str(tmp_path / "theirs.yaml")])
