"""A script's settings, without running it."""

import importlib.util
import sys
from functools import cache
from typing import get_type_hints

from ssl_models.core.settings.command_line import parse_config, parse_flags
from ssl_models.core.settings.training import TrainingConfig
from support.processes import ROOT

SCRIPTS = sorted(ROOT.glob("scripts/[a-z]*.py"))


@cache
def module_of(file):
    spec = importlib.util.spec_from_file_location(f"{file.parent.name}_{file.stem}", file)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def config_class(file):
    return next(iter(get_type_hints(module_of(file).main).values()))


def parse(file, flags):
    if issubclass(cls := config_class(file), TrainingConfig):
        return parse_config(cls, flags, getattr(module_of(file), "RECIPES", None), "")
    return parse_flags(cls, flags, "")
