"""The YAML files that are not flat: a recipe's `tasks` section, and the files of the authors' program."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from ssl_models.core.errors import UserError, did_you_mean
from ssl_models.core.settings.yaml_files import convert, section_entries
from ssl_models.dense.tasks import BENCHMARKS, task_text

log = logging.getLogger(__name__)

Entries = dict[str, yaml.Node]

_AUTHORS_PROCESSES = 4
_RENAMED = {
    "lr": "learning_rate",
    "scheduler": "schedule",
    "val_batch": "eval_batch_size",
    "nworkers": "num_workers",
    "eval_freq": "eval_every_epochs",
}
_SECTIONS = {
    "backbone": {
        "backbone_type": "backbone",
        "pretrained": "pretrained",
        "num_prompts": "prompts",
        "adapter_module": "adapter",
        "down_ratio": "down_ratio",
        "reduction_ratio": "reduction_ratio",
    },
    "decoder": {
        "decoder_type": "decoder",
        "num_prompts": "decoder_prompts",
        "depths": "decoder_depths",
        "num_heads": "decoder_heads",
        "window_size": "decoder_window",
        "mlp_ratio": "decoder_mlp_ratio",
        "drop_path_rate": "decoder_drop_path",
        "drop_rate": "decoder_dropout",
        "attn_drop_rate": "decoder_attention_dropout",
        "task_ind_dim": "task_vector_size",
        "task_embed_dim": "task_map_channels",
    },
    "head": {"head_type": "head"},
}
_VALUES = {
    "adapter": {"mixtaskadapter": "mix", "adapter": "plain", "none": "none", "null": "none", "~": "none", "": "none"},
    "decoder": {"light_prompt_decoder": "prompt", "task_gate_decoder": "gate"},
}
_THEIRS = {"arch", "task_dict", "tr_batch", "max_epochs", "max_iters", "grad_clip", "results_dir", *_RENAMED}


def flatten_sections(entries: Entries, path: Path) -> Entries:
    file = _File(dict(entries), path)
    if "tasks" in entries:
        file.put("tasks", _task_texts(entries["tasks"], path), file.entries.pop("tasks"))
    if _THEIRS & set(entries) or any(isinstance(entries.get(name), yaml.MappingNode) for name in _SECTIONS):
        _read_network(file)
        _read_training(file)
    return file.entries


class _File:
    """Entries that keep their lines as they are renamed."""

    def __init__(self, entries: Entries, path: Path) -> None:
        self.entries, self.path = entries, path

    def error(self, node: yaml.Node, text: str) -> UserError:
        return UserError(f"{self.path}, line {node.start_mark.line + 1}: {text}")

    def put(self, name: str, value: Any, origin: yaml.Node) -> None:
        if name in self.entries:
            raise self.error(origin, f"this sets {name}, which the file also sets by that name. Keep one.")
        if isinstance(value, list):
            value = yaml.SequenceNode("", [yaml.ScalarNode("", text) for text in value], origin.start_mark)
        self.entries[name] = (
            value if isinstance(value, yaml.Node) else yaml.ScalarNode("", str(value), origin.start_mark)
        )

    def take(self, name: str) -> yaml.Node | None:
        return self.entries.pop(name, None)

    def read(self, name: str, node: yaml.Node, hint: Any) -> Any:
        try:
            return convert(node, hint)
        except ValueError as error:
            raise self.error(node, f"{name} must be {error}.") from None

    def word(self, name: str) -> str | None:
        return self.read(name, self.entries[name], str).strip().lower() if name in self.entries else None


def _task_texts(node: yaml.Node, path: Path) -> list[str]:
    """From a mapping of names to options, a list of such mappings or of texts, or texts on one line."""
    if isinstance(node, yaml.ScalarNode):
        return [text.strip(",") for text in re.split(r"\s+|,(?=[\w-]+(?:[\s,:]|$))", node.value) if text.strip(",")]
    if isinstance(node, yaml.SequenceNode):
        if any(isinstance(item, yaml.SequenceNode) for item in node.value):
            raise _File({}, path).error(node, "write each task as 'NAME: {OPTION: VALUE, ...}'.")
        return [text for item in node.value for text in _task_texts(item, path)]
    assert isinstance(node, yaml.MappingNode)
    if isinstance(section_entries(node, path).get("name"), yaml.ScalarNode):
        options = _options(node, path)
        return [task_text(options.pop("name"), options)]
    return [
        task_text(_File({}, path).read("a task's name", key, str), _options(value, path)) for key, value in node.value
    ]


def _options(node: yaml.Node, path: Path) -> dict[str, str]:
    file = _File({}, path)
    if isinstance(node, yaml.MappingNode):
        return {name: file.read(name, value, str) for name, value in section_entries(node, path).items()}
    kind = file.read("a task", node, str | None)
    return {} if kind is None else {"kind": kind}


def _read_network(file: _File) -> None:
    for section, names in _SECTIONS.items():
        if isinstance(node := file.entries.get(section), yaml.MappingNode):
            del file.entries[section]
            for key, value in section_entries(node, file.path).items():
                if key not in names:
                    raise file.error(value, f"'{key}' is not a setting of {section}.{did_you_mean(key, names)}")
                file.put(names[key], value, value)
    for name in ("backbone", *_VALUES):
        if (word := file.word(name)) is not None:
            ours = (
                re.sub(r"^(prompt|adapter)_(?=swin)", "", word) if name == "backbone" else _VALUES[name].get(word, word)
            )
            file.put(name, ours, file.entries.pop(name))
    if (arch := file.word("arch")) is not None:
        node = file.entries.pop("arch")
        if arch not in ("md", "tc"):
            raise file.error(node, f"arch must be md or tc, not {arch!r}.")
        decoder = file.word("decoder")
        file.put("architecture", "multi_decoder" if arch == "md" else "tit" if decoder == "gate" else "pgt", node)
        their_defaults = {"prompts": 0, "adapter": "none", **({"decoder_prompts": 0} if decoder == "prompt" else {})}
        for name in their_defaults.keys() - file.entries.keys():
            file.put(name, their_defaults[name], node)


def _read_training(file: _File) -> None:
    entries, readings = file.entries, []
    for theirs in _RENAMED.keys() & entries.keys():
        value = entries.pop(theirs)
        file.put(_RENAMED[theirs], value, value)
    if node := file.take("tr_batch"):
        share = file.read("tr_batch", node, int)
        file.put("batch_size", _AUTHORS_PROCESSES * share, node)
        readings.append(
            f"tr_batch {share} is the share of each of {_AUTHORS_PROCESSES} processes, "
            f"so --batch-size is {_AUTHORS_PROCESSES * share}"
        )
    if node := file.take("grad_clip"):
        file.put("max_gradient_norm", file.read("grad_clip", node, float) or None, node)
    if node := file.take("results_dir"):
        folder = Path(file.read("results_dir", node, str), file.path.stem)
        file.put("output_dir", folder, node)
        readings.append(f"--output-dir is {folder}")
    if node := file.take("task_dict"):
        file.put("tasks", _repeated_tasks(file, node), node)
    lengths: Entries = {name: entries.pop(name) for name in ("max_epochs", "max_iters") if name in entries}
    if lengths:
        readings += _read_length(file, lengths)
    if readings:
        log.info(f"{file.path} is in the authors' form. Unless a flag says otherwise: {'; '.join(readings)}.")


def _repeated_tasks(file: _File, node: yaml.Node) -> list[str]:
    if not isinstance(node, yaml.MappingNode) or (dataset := file.word("dataset")) not in BENCHMARKS:
        raise file.error(node, f"task_dict holds 'TASK: COUNT', and needs dataset: {' or '.join(BENCHMARKS)}.")
    known, texts = BENCHMARKS[dataset].tasks, []
    for name, value in section_entries(node, file.path).items():
        if (count := file.read(name, value, int)) and (name not in known or count < 0):
            raise file.error(value, f"task_dict counts how often each of these is trained: {', '.join(known)}.")
        texts += [task_text(name, {"weight": count * known[name].weight})] if count else []
    if not texts:
        raise file.error(node, "task_dict drops every task. Set one to 1.")
    return texts


def _read_length(file: _File, nodes: Mapping[str, yaml.Node]) -> list[str]:
    epochs, steps = (file.read(name, nodes[name], int) if name in nodes else 0 for name in ("max_epochs", "max_iters"))
    schedule, origin = file.word("schedule"), next(iter(nodes.values()))
    if (schedule == "poly" and not steps) or (schedule == "cosine" and not epochs) or not (epochs or steps):
        raise file.error(origin, "the poly scheduler needs max_iters above 0, and the cosine one max_epochs above 0.")
    file.put(*(("epochs", epochs) if epochs else ("max_steps", steps)), origin)
    if schedule != "poly":
        return ["max_iters has no part, as max_epochs is set"] if epochs and steps else []
    if epochs:
        file.put("decay_steps", steps, origin)
    return ["the authors' poly scheduler has no warm-up"] if file.take("warmup_epochs") else []
