"""List the installed scripts and accelerate configs, or print the path of one config.

accelerate launch --config_file "$(python -m ssl_models single_gpu)" -m ssl_models.scripts.pretrain_clove
"""

import argparse
import ast
from importlib import import_module
from pathlib import Path


def files_of(package: str, pattern: str) -> dict[str, Path]:
    folder = Path(import_module(f"ssl_models.{package}").__path__[0])
    return {file.stem: file for file in sorted(folder.glob(pattern))}


def main() -> None:
    configs = files_of("accelerate_configs", "*.yaml") | files_of("accelerate_configs", "*.sbatch")
    parser = argparse.ArgumentParser(
        "python -m ssl_models", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("config", nargs="?", choices=configs, help="the config whose path is printed")
    if name := parser.parse_args().config:
        print(configs[name])
        return
    print("Scripts. Run one as: accelerate launch -m ssl_models.scripts.NAME")
    for name, file in files_of("scripts", "[a-z]*.py").items():
        print(f"  {name:<24}{(ast.get_docstring(ast.parse(file.read_bytes())) or '').splitlines()[0]}")
    print(f'\nAccelerate configs: {", ".join(configs)}.\nUse one as: --config_file "$(python -m ssl_models NAME)"')


if __name__ == "__main__":
    main()
