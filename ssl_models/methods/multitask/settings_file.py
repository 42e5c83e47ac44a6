"""The entries of a YAML file while they are translated into our settings."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from ssl_models.core.errors import UserError
from ssl_models.core.settings.conversion import convert

Entries = dict[str, yaml.Node]


@dataclass(frozen=True)
class SettingsFile:
    """A file's entries as YAML nodes, which keep their lines for messages as they are renamed and replaced."""

    entries: Entries
    path: Path

    def error(self, node: yaml.Node, text: str) -> UserError:
        """Return an error that names the file and the node's line."""
        return UserError(f"{self.path}, line {node.start_mark.line + 1}: {text}")

    def put(self, name: str, value: Any, origin: yaml.Node) -> None:
        """Add an entry that comes from the line of `origin`. `value` is a node, a list of texts or a plain value."""
        if name in self.entries:
            raise self.error(origin, f"this sets {name}, which the file also sets by that name. Keep one.")
        if isinstance(value, yaml.Node):
            self.entries[name] = value
        elif isinstance(value, list):
            items = [yaml.ScalarNode("", text) for text in value]
            self.entries[name] = yaml.SequenceNode("", items, origin.start_mark)
        else:
            self.entries[name] = yaml.ScalarNode("", str(value), origin.start_mark)

    def take(self, name: str) -> yaml.Node | None:
        """Remove an entry and return its node, or None if there is none."""
        return self.entries.pop(name, None)

    def read(self, name: str, node: yaml.Node, value_type: Any) -> Any:
        """Return a node's value as `value_type`. An error calls it `name`."""
        try:
            return convert(node, value_type)
        except ValueError as error:
            raise self.error(node, f"{name} must be {error}.") from None

    def word(self, name: str) -> str | None:
        """Return an entry's text in lower case, or None if there is no such entry."""
        if name not in self.entries:
            return None
        return self.read(name, self.entries[name], str).strip().lower()
