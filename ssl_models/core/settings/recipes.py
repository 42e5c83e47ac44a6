"""Find and read what `--config` names: a recipe that comes with a method, or a user's YAML file."""

from pathlib import Path
from typing import Any

from ssl_models.core.errors import UserError
from ssl_models.core.settings.training import TrainingConfig
from ssl_models.core.settings.yaml_files import read_settings


def shipped_recipes(folder: Path | None) -> dict[str, Path]:
    """Return the recipes in a method's folder of them, by name."""
    if folder is None:
        return {}
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def read_recipe(cls: type[TrainingConfig], name: str | None, folder: Path | None) -> dict[str, Any]:
    """Return the settings in the file `name`, or else in the recipe of that name in `folder`. None gives none."""
    if name is None:
        return {}
    return read_settings(_find_recipe(name, folder), cls)


def _find_recipe(name: str, folder: Path | None) -> Path:
    path = Path(name).expanduser()
    if path.is_file():
        return path
    recipes = shipped_recipes(folder)
    if not recipes:
        raise UserError(f"--config is {name!r}, which is not a file.")
    recipe_name = name.lower().removesuffix(".yaml").replace("-", "_")
    if recipe_name not in recipes:
        raise UserError(
            f"--config is {name!r}, which is neither a file nor a recipe. The recipes: {', '.join(recipes)}."
        )
    return recipes[recipe_name]
