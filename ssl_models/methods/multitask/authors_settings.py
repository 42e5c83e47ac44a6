"""The YAML files of the PGT and TIT authors' program, translated into our settings."""

import logging
import re
from pathlib import Path
from typing import Any

import yaml

from ssl_models.core.errors import did_you_mean
from ssl_models.core.settings.yaml_files import section_entries
from ssl_models.dense.tasks import BENCHMARKS, task_text
from ssl_models.methods.multitask.settings_file import Entries, SettingsFile

log = logging.getLogger(__name__)

_AUTHORS_PROCESSES = 4
_RENAMED = {
    "lr": "learning_rate",
    "scheduler": "schedule",
    "val_batch": "eval_batch_size",
    "nworkers": "num_workers",
    "eval_freq": "eval_every_epochs",
}
"""Their top-level names, and ours."""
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
"""The names in each of their sections, and ours."""
_RENAMED_VALUES = {
    "adapter": {"mixtaskadapter": "mix", "adapter": "plain", "none": "none", "null": "none", "~": "none", "": "none"},
    "decoder": {"light_prompt_decoder": "prompt", "task_gate_decoder": "gate"},
}
_THEIR_NAMES = {"arch", "task_dict", "tr_batch", "max_epochs", "max_iters", "grad_clip", "results_dir", *_RENAMED}


def is_in_authors_form(entries: Entries) -> bool:
    """Return whether a file has a name or a section that only the authors' program uses."""
    has_section = any(isinstance(entries.get(name), yaml.MappingNode) for name in _SECTIONS)
    return has_section or not _THEIR_NAMES.isdisjoint(entries)


def translate_authors_settings(file: SettingsFile) -> None:
    """Replace the authors' entries with ours, and tell the user of those whose meaning is not obvious."""
    _flatten_network_sections(file)
    _rename_values(file)
    _translate_architecture(file)
    notes = _translate_training(file) + _translate_length(file)
    if notes:
        log.info(f"{file.path} is in the authors' form. Unless a flag says otherwise: {'; '.join(notes)}.")


def _flatten_network_sections(file: SettingsFile) -> None:
    for section, our_names in _SECTIONS.items():
        node = file.entries.get(section)
        if not isinstance(node, yaml.MappingNode):
            continue
        del file.entries[section]
        for name, value in section_entries(node, file.path).items():
            if name not in our_names:
                raise file.error(value, f"'{name}' is not a setting of {section}.{did_you_mean(name, our_names)}")
            file.put(our_names[name], value, value)


def _rename_values(file: SettingsFile) -> None:
    """Give the backbone, the adapter and the decoder our names."""
    backbone = file.word("backbone")
    if backbone is not None:
        plain_backbone = re.sub(r"^(prompt|adapter)_(?=swin)", "", backbone)
        file.put("backbone", plain_backbone, file.entries.pop("backbone"))
    for name, our_values in _RENAMED_VALUES.items():
        value = file.word(name)
        if value is not None:
            file.put(name, our_values.get(value, value), file.entries.pop(name))


def _translate_architecture(file: SettingsFile) -> None:
    """Turn `arch`, which is md for a multi-decoder or tc for a task-conditional network, into `architecture`."""
    arch = file.word("arch")
    if arch is None:
        return
    node = file.entries.pop("arch")
    if arch not in ("md", "tc"):
        raise file.error(node, f"arch must be md or tc, not {arch!r}.")
    decoder = file.word("decoder")
    conditional_architecture = "tit" if decoder == "gate" else "pgt"
    file.put("architecture", "multi_decoder" if arch == "md" else conditional_architecture, node)

    # Their networks have no prompts or adapters that the file does not name, whatever the architecture.
    their_defaults: dict[str, Any] = {"prompts": 0, "adapter": "none"}
    if decoder == "prompt":
        their_defaults["decoder_prompts"] = 0
    for name, value in their_defaults.items():
        if name not in file.entries:
            file.put(name, value, node)


def _translate_training(file: SettingsFile) -> list[str]:
    """Translate all that is left but the run's length, and return the notes for the user."""
    notes = []
    for their_name, our_name in _RENAMED.items():
        node = file.take(their_name)
        if node is not None:
            file.put(our_name, node, node)

    node = file.take("tr_batch")
    if node is not None:
        batch_size_per_process = file.read("tr_batch", node, int)
        batch_size = _AUTHORS_PROCESSES * batch_size_per_process
        file.put("batch_size", batch_size, node)
        notes.append(
            f"tr_batch {batch_size_per_process} is the share of each of {_AUTHORS_PROCESSES} processes, "
            f"so --batch-size is {batch_size}"
        )

    node = file.take("grad_clip")
    if node is not None:
        file.put("max_gradient_norm", file.read("grad_clip", node, float) or None, node)

    node = file.take("results_dir")
    if node is not None:
        folder = Path(file.read("results_dir", node, str), file.path.stem)
        file.put("output_dir", folder, node)
        notes.append(f"--output-dir is {folder}")

    node = file.take("task_dict")
    if node is not None:
        file.put("tasks", _tasks_of_task_dict(file, node), node)
    return notes


def _tasks_of_task_dict(file: SettingsFile, node: yaml.Node) -> list[str]:
    """Return the tasks of `task_dict`. One that their step trains several times has that many times the weight."""
    dataset = file.word("dataset") if isinstance(node, yaml.MappingNode) else None
    if dataset not in BENCHMARKS:
        raise file.error(node, f"task_dict holds 'TASK: COUNT', and needs dataset: {' or '.join(BENCHMARKS)}.")
    assert isinstance(node, yaml.MappingNode)
    tasks = BENCHMARKS[dataset].tasks
    texts = []
    for name, value in section_entries(node, file.path).items():
        count = file.read(name, value, int)
        if count == 0:
            continue
        if name not in tasks or count < 0:
            raise file.error(value, f"task_dict counts how often each of these is trained: {', '.join(tasks)}.")
        texts.append(task_text(name, {"weight": count * tasks[name].weight}))
    if not texts:
        raise file.error(node, "task_dict drops every task. Set one to 1.")
    return texts


def _translate_length(file: SettingsFile) -> list[str]:
    """Translate `max_epochs` and `max_iters`, and return the notes for the user."""
    epochs_node = file.take("max_epochs")
    steps_node = file.take("max_iters")
    origin = epochs_node or steps_node
    if origin is None:
        return []
    epochs = file.read("max_epochs", epochs_node, int) if epochs_node else 0
    steps = file.read("max_iters", steps_node, int) if steps_node else 0
    schedule = file.word("schedule")
    if (schedule == "poly" and not steps) or (schedule == "cosine" and not epochs) or not (epochs or steps):
        raise file.error(origin, "the poly scheduler needs max_iters above 0, and the cosine one max_epochs above 0.")

    if epochs:
        file.put("epochs", epochs, origin)
    else:
        file.put("max_steps", steps, origin)
    if schedule != "poly":
        return ["max_iters has no part, as max_epochs is set"] if epochs and steps else []
    if epochs:
        file.put("decay_steps", steps, origin)
    has_warmup = file.take("warmup_epochs") is not None
    return ["the authors' poly scheduler has no warm-up"] if has_warmup else []
