"""The YAML files that are not flat: a recipe's `tasks` section, and the files of the authors' program."""

import re
from pathlib import Path

import yaml

from ssl_models.core.settings.yaml_files import section_entries
from ssl_models.dense.tasks import task_text
from ssl_models.methods.multitask.authors_settings import is_in_authors_form, translate_authors_settings
from ssl_models.methods.multitask.settings_file import Entries, SettingsFile

_BETWEEN_TASKS = re.compile(r"\s+|,(?=[\w-]+(?:[\s,:]|$))")
"""White space, or a comma before a task's name. A comma before OPTION=VALUE stays within its task."""


def flatten_sections(entries: Entries, path: Path) -> Entries:
    """Return the top-level entries of the YAML file at `path` as one for each of our settings."""
    file = SettingsFile(dict(entries), path)
    if "tasks" in entries:
        node = file.entries.pop("tasks")
        file.put("tasks", _task_texts(file, node), node)
    if is_in_authors_form(entries):
        translate_authors_settings(file)
    return file.entries


def _task_texts(file: SettingsFile, node: yaml.Node) -> list[str]:
    """Return tasks as --tasks takes them, from texts on one line, a mapping of names to options, or a list of those."""
    if isinstance(node, yaml.ScalarNode):
        texts = [text.strip(",") for text in _BETWEEN_TASKS.split(node.value)]
        return [text for text in texts if text]
    if isinstance(node, yaml.SequenceNode):
        if any(isinstance(item, yaml.SequenceNode) for item in node.value):
            raise file.error(node, "write each task as 'NAME: {OPTION: VALUE, ...}'.")
        return [text for item in node.value for text in _task_texts(file, item)]
    assert isinstance(node, yaml.MappingNode)
    is_one_task = isinstance(section_entries(node, file.path).get("name"), yaml.ScalarNode)
    if is_one_task:
        options = _task_options(file, node)
        name = options.pop("name")
        return [task_text(name, options)]
    return [task_text(file.read("a task's name", key, str), _task_options(file, value)) for key, value in node.value]


def _task_options(file: SettingsFile, node: yaml.Node) -> dict[str, str]:
    """Return one task's options from a mapping of them, from its kind alone, or from nothing."""
    if isinstance(node, yaml.MappingNode):
        return {name: file.read(name, value, str) for name, value in section_entries(node, file.path).items()}
    kind = file.read("a task", node, str | None)
    return {} if kind is None else {"kind": kind}
