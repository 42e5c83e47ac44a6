"""Finds the packages, so that a new method's folder is installed unasked. All else is in pyproject.toml."""

from setuptools import find_namespace_packages, setup

MAPPED = ["ssl_models.accelerate_configs", "ssl_models.scripts"]

setup(packages=[*find_namespace_packages(include=["ssl_models", "ssl_models.*"]), *MAPPED])
