"""List the installed scripts and accelerate configs, or print the path of one config.

accelerate launch --config_file "$(python -m ssl_models single_gpu)" -m ssl_models.scripts.pretrain_clove
"""

import argparse
import ast
from importlib import import_module
from pathlib import Path


def main() -> None:
    """Print the path of the config that the command line names, or else list what is installed."""
    configs = _files_in("accelerate_configs", "*.yaml") | _files_in("accelerate_configs", "*.sbatch")
    parser = argparse.ArgumentParser(
        "python -m ssl_models", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("config", nargs="?", choices=configs, help="the config whose path is printed")
    config_name = parser.parse_args().config
    if config_name is not None:
        print(configs[config_name])
        return

    print("Scripts. Run one as: accelerate launch -m ssl_models.scripts.NAME")
    for name, file in _files_in("scripts", "[a-z]*.py").items():
        print(f"  {name:<24}{_summary_of(file)}")
    print(f"\nAccelerate configs: {', '.join(configs)}.")
    print('Use one as: --config_file "$(python -m ssl_models NAME)"')


def _files_in(package: str, pattern: str) -> dict[str, Path]:
    """Return the files in a subpackage of ssl_models that match a glob, by their names without the suffix."""
    folder = Path(import_module(f"ssl_models.{package}").__path__[0])
    return {file.stem: file for file in sorted(folder.glob(pattern))}


def _summary_of(script: Path) -> str:
    """Return the first line of a script's docstring, without importing the script."""
    docstring = ast.get_docstring(ast.parse(script.read_bytes())) or ""
    return docstring.partition("\n")[0]


if __name__ == "__main__":
    main()
