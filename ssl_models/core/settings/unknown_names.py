"""Say what to use in place of a flag, keyword or YAML key that a script does not have."""

import re
from collections.abc import Callable, Collection
from difflib import get_close_matches
from typing import Any

from ssl_models.core.settings.conversion import is_number
from ssl_models.core.settings.fields import flag, flag_types, types_when_set
from ssl_models.core.settings.original_options import PROGRAMS
from ssl_models.core.settings.training import TrainingConfig

_OUR_FLAG = re.compile(r"--([a-z][a-z-]*)(?![\w-])")
"""Matches a flag of ours in a sentence. Those of Accelerate's launcher have underscores, and do not match."""

_MOST_SUGGESTIONS = 3


def explain_flag(cls: type, typed_flag: str, value: str) -> str | None:
    """Return why a script refuses a flag, and what to use instead. Return None if the script has that flag.

    Args:
        cls: The script's config class.
        typed_flag: Such as "--moco_k" or "-lr".
        value: The word after it.
    """
    names = _flag_names(cls)
    name = typed_flag.lstrip("-").replace("-", "_")
    is_ours = name in names and typed_flag.startswith("--")
    if is_ours and not _has_the_original_meaning(name, value, names):
        return None
    return f"{typed_flag} {_explain(name, names, spell=flag)}"


def explain_key(name: str, value: Any, names: Collection[str]) -> str | None:
    """Return why a keyword or a YAML key is refused, or None if it is one of the script's settings, `names`.

    The text continues a sentence whose subject is the key.
    """
    if name in names and not _has_the_original_meaning(name, value, names):
        return None
    return _explain(name, names, spell=str)


def settings_named_in(advice: str) -> list[str]:
    """Return the names of the settings whose flags a sentence mentions."""
    return [name.replace("-", "_") for name in _OUR_FLAG.findall(advice)]


def _flag_names(cls: type) -> list[str]:
    """Return the name in each of a script's flags, with `no_NAME` for a boolean and `config` for its recipes."""
    hints = flag_types(cls)
    names = [*hints, "help", "help_all"]
    names += [f"no_{name}" for name, hint in hints.items() if types_when_set(hint) == [bool]]
    if issubclass(cls, TrainingConfig):
        names.append("config")
    return names


def _has_the_original_meaning(name: str, value: Any, names: Collection[str]) -> bool:
    """Return whether a name that we share with the original program has a value that only suits that program.

    There is one such name: CLoVE's `--crop` takes a number, and ours takes a word.
    """
    if name != "crop" or not is_number(str(value)):
        return False
    return any(program.is_for(names) and program.advice_for(name) for program in PROGRAMS)


def _explain(name: str, names: Collection[str], spell: Callable[[str], str]) -> str:
    """Return the rest of the sentence that refuses `name`. `spell` writes a setting as a flag or as a key."""

    def respelled(advice: str) -> str:
        return _OUR_FLAG.sub(lambda match: spell(match[1].replace("-", "_")), advice)

    programs = [program for program in PROGRAMS if program.advice_for(name)]
    for program in programs:
        if program.is_for(names):
            verdict = "has another meaning here than in" if name in names else "is not a setting here, but an option of"
            return f"{verdict} {program.title}. {respelled(program.advice_for(name))}"

    # The option is unknown, or it belongs to the original of another script, whose advice may not hold for this one.
    counterparts = [setting for program in programs for setting in settings_named_in(program.advice_for(name))[:1]]
    suggestions = " or ".join(map(spell, _similar_names(name, counterparts, names)))
    if suggestions:
        return f"is not a setting. Did you mean {suggestions}? The script's --help-all lists them all."
    if programs and name not in counterparts:
        program = programs[0]
        return (
            f"is not a setting of this script. It is an option of {program.title}, whose work {program.script}.py "
            f"does. There: {respelled(program.advice_for(name))}"
        )
    return "is not a setting. The script's --help-all lists them all."


def _similar_names(name: str, counterparts: list[str], names: Collection[str]) -> list[str]:
    """Return those of `names` that may be meant: its `counterparts` in other scripts, or else similar spellings."""
    related = [candidate for candidate in names if candidate in counterparts]
    if not related and "learning_rate" in counterparts:  # Some scripts have several, and none of that plain name.
        related = [candidate for candidate in names if candidate.endswith("learning_rate")]
    return related[:_MOST_SUGGESTIONS] or get_close_matches(name, list(names), n=_MOST_SUGGESTIONS)
