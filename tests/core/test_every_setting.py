"""Every setting of every script is explained, and changes something."""

import hashlib
import json
import re
from dataclasses import replace
from functools import cache
from typing import Literal, get_args, get_origin

import pytest
from safetensors.torch import load_file
from support.dense import TASKS
from support.methods import METHODS, Trainer
from support.processes import ROOT
from support.scripts import SCRIPTS, config_class, parse

from ssl_models.core.settings.fields import flag, flag_types, flatten, leaves
from ssl_models.core.settings.help_page import help_texts
from ssl_models.core.settings.training import RunConfig
from ssl_models.core.settings.yaml_files import dump_settings

BY_SCRIPT = pytest.mark.parametrize("script", SCRIPTS, ids=lambda file: file.stem)


def settings_of(script):
    """Those that have a flag."""
    cls = config_class(script)
    return {field.name: (field, hint) for field, hint in leaves(cls) if field.name in flag_types(cls)}


@BY_SCRIPT
def test_every_setting_has_a_name_of_its_own_and_a_help_text(script):
    names, texts = [field.name for field, _ in leaves(config_class(script))], help_texts(config_class(script))
    assert len(names) == len(set(names))
    assert [name for name in settings_of(script) if not texts.get(name, "").endswith(".")] == []


@pytest.mark.parametrize("recipe", sorted(ROOT.glob("ssl_models/methods/*/recipes/*.yaml")), ids=lambda x: x.stem)
def test_every_recipe_survives_being_saved(recipe, tmp_path):
    found = ROOT.glob(f"scripts/*{recipe.parts[-3]}.py")
    script = next(file for file in found if "train_" in file.name or file.stem == "distill")
    config = parse(script, f"--config {recipe.stem} --data 2024-05-01 --output-dir None --eval-data 010".split())
    (tmp_path / "config.yaml").write_text(dump_settings(flatten(config)))
    assert parse(script, ["--config", str(tmp_path / "config.yaml")]) == config


# For a setting: flags that it needs, and a value to try. Others get a value from their type.
CHANGES = {
    "holdout_share": ("--eval-samples 64", "0.4"),
    "canvas_size": ("", "24"),
    "streaming": None,  # training/test_resume.py
    "decode_on_device": None,  # The pixels are the same: nn/test_faster_paths.py.
    "adasum": None,  # It needs several processes: video/test_scripts.py.
    "hold_out_eval": None,  # It needs --eval-pairs: methods/tca/test_scores.py.
    "dataset": None,  # dense/test_data.py
    "swap_sides": None,  # It needs classes with sides: dense/test_sides.py.
    "pretrained": None,  # It needs a download: methods/multitask/test_script.py.
    "weights": None,  # weights/test_weights.py
    "backbone": None,  # Each method's row names another than the default.
    "tasks": None,
    "architecture": None,
    "encoder": None,
    "epochs": None,  # In place of --max-steps: core/test_settings.py.
    "batch_size": ("", "4"),
    "gradient_accumulation_steps": ("", "2"),
    "max_gradient_norm": ("", "1e-4"),
    "gradient_compression": ("", "powersgd"),
    "powersgd_rank": ("--gradient-compression powersgd", "1"),
    "small_stem": ("--backbone test_resnet --output-stride 8", "True"),
    "output_stride": ("--backbone test_resnet --output-stride 8", "32"),
    "weight_decay": ("", "0.1"),
    "loss": ("", "circle_paper"),
    "image_size": ("", "64"),
    "local_crop_size": ("", "24"),
    "blur_probabilities": ("", "each 0.9"),
    "attention_heads": ("", "4"),
    "attention_temperature": ("--attention normalized", "0.5"),
    "pairs": ("", "disjoint"),
    "preprocessing": ("", "masked_faces"),
    "augment": ("--pairs disjoint", "False"),
    "orient_alike": ("--pairs disjoint", "True"),
    "backbone_learning_rate": ("", "0.01"),
    "drop_path": ("", "0.5"),
    "validate_every_epochs": ("--holdout-share 0.4", "0"),
    "eval_samples": ("", "3"),
    "knn_bank_size": ("", "3"),
    "largest_class_share": ("", "0.4"),
    "decay_steps": ("", "100"),
    "decoder_heads": ("", "1"),
    "decoder_window": ("", "3"),
    "down_ratio": ("--adapter mix", "2"),
    "reduction_ratio": ("--adapter mix", "1"),
    "adapter": ("", "plain"),
    "decoder": ("--architecture tit", "prompt"),
    "task_vector_size": ("--architecture tit", "3"),
    "task_map_channels": ("--architecture tit", "3"),
    "head": ("", "base"),
    "heads": ("", "4"),
    "identity_start": ("", "True"),
    "output_width": ("--encoder nextvlad", "24"),
    "clusters": ("--encoder nextvlad", "2"),
    "groups": ("--encoder nextvlad", "4"),
    "expansion": ("--encoder nextvlad", "3"),
    "normalize_input": ("--encoder nextvlad", "False"),
    "momentum": ("--optimizer sgd", "0.5"),
    "warmup_epochs": ("", "0.25"),
    "bands": ("", "2 1"),
    "value_range": ("", "0 100"),
    "mean": ("", "0.1"),
    "std": ("", "0.1"),
    "nodata": ("--bands 1", "128"),
    "colour": ("--bands 1 2 3", "False"),
    "tile_size": ("", "24"),
    "normals_y": None,  # data/pixels/test_many_channels.py, as are the next two.
    "teacher_bands": None,
    "true_colour": None,  # data/pixels/test_true_colour.py
    "neighbour_slices": None,  # dense/test_labelled_volumes.py
    "encoder_zoom": None,  # methods/multitask/test_vits.py
    "turn_probability": None,
    "trained_blocks": ("--weights TRAINED", "all"),
    "freeze_batch_norm": ("--weights TRAINED", "False"),
    "base_learning_rate": ("--optimizer muon", "0.02"),
    "bias_learning_rate": ("--optimizer lars", "0.01"),
    "labels_per_class": ("", "8"),
    "label_separator": ("", ";"),
    "lars_trust": ("--optimizer lars", "0.01"),
    "lars_clip": ("--optimizer lars", "True"),
    "heads_first": ("", "0.3"),
    "teacher": None,  # methods/distill/test_distill.py
    "teacher_image_size": ("", "24"),
    "teacher_temperature": ("", "0.02 0.03"),
    "teacher_momentum": ("", "0.7"),
}
SMALL = {
    "--architecture tit": "--backbone swin_micro --image-size 32 --decoder-width 8 --architecture tit",
    "--encoder nextvlad": "--encoder nextvlad --clusters 3 --output-width 16 --negatives 3",
}


def can_show_a_change(method, name):
    if name == "colour":
        return method.pretrains  # In a dense run it changes only the pictures and the stored mapping.
    if name == "trained_blocks" and method.script == "train_multitask":
        return False  # PGT refuses it: methods/multitask/test_vits.py.
    needs, _ = CHANGES.get(name, ("", None))
    needs_a_convnet = "test_resnet" in needs or name == "freeze_batch_norm"
    return not (needs_a_convnet and method.script == "pretrain_dinov2")


def cases():
    """Of the settings that can change the result. Those that all scripts share are tried in the first."""
    seen = set()
    for method in (x for x in METHODS if x.name not in ("multi_decoder", "tit", "nextvlad")):
        for name, (field, hint) in settings_of(ROOT / "scripts" / f"{method.script}.py").items():
            is_shared = field in seen and name in {x.name for x, _ in leaves(RunConfig)}
            is_left_out = field.metadata.get("free") or is_shared or CHANGES.get(name, "") is None
            if not is_left_out and can_show_a_change(method, name):
                yield pytest.param(method, name, hint, id=f"{method.script}-{name}")
            seen.add(field)


def other_value(value, hint):
    if isinstance(value, list):
        return " ".join(other_value(x, type(x)) for x in value)
    if choices := [x for kind in (hint, *get_args(hint)) if get_origin(kind) is Literal for x in get_args(kind)]:
        return next(x for x in choices if x != value)
    if isinstance(value, bool):
        return str(not value)
    return str(value + 2 if isinstance(value, int) else value * 0.6 or 0.3)


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    """What a run of these flags learned and logged, and its resolved settings."""

    @cache
    def run(method, data, flags):
        folder = tmp_path_factory.mktemp("run")
        Trainer(method, data)(folder, f"--max-steps 6 {flags}").succeeded()
        lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
        logged = [{name: x for name, x in line.items() if not re.search("second|wait", name)} for line in lines]
        weights = b"".join(x.numpy().tobytes() for x in load_file(folder / "model.safetensors").values())
        resolved = parse(ROOT / "scripts" / f"{method.script}.py", ["--config", str(folder / "config.yaml")])
        return (logged, hashlib.sha256(weights).digest()), flatten(resolved)

    return run


@pytest.mark.slow
@pytest.mark.parametrize(("method", "name", "hint"), list(cases()))
def test_a_setting_changes_what_a_run_learns_or_logs(request, outcome, method, name, hint):
    data = request.getfixturevalue(method.data_fixture)
    needs, value = CHANGES.get(name, ("", None))
    if needs in SMALL:
        method, needs = replace(method, tiny=SMALL[needs] + f" --tasks {TASKS}" * method.takes_images), ""
    elif method.variant == "pgt" and "test_resnet" in needs:
        method = next(x for x in METHODS if x.variant == "multi_decoder")
    if "TRAINED" in needs:
        needs = needs.replace("TRAINED", outcome(method, data, "")[1]["output_dir"])
    usual, settings = outcome(method, data, needs)
    value = value or other_value(settings[name], hint)
    if value.startswith("each"):
        value = " ".join(value.split()[1:] * len(settings[name]))
    changed = {"True": flag(name), "False": flag(f"no_{name}")}.get(value, f"{flag(name)} {value}")
    assert outcome(method, data, f"{needs} {changed}")[0] != usual
