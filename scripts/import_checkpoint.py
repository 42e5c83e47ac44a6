"""Turn a checkpoint of a paper's own program into model.safetensors and backbone/, as a run leaves them.

python scripts/import_checkpoint.py FILE --output-dir FOLDER

The script reads the tensors' names and shapes to tell which program wrote the checkpoint. No code in it is run.
"""

import logging
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import tyro

from ssl_models.core.console import is_main_process
from ssl_models.core.outputs import check_folder, claim_folder
from ssl_models.core.settings.command_line import parse_flags
from ssl_models.core.settings.fields import refuse_unused, require_range
from ssl_models.training.command.running import run_command

log = logging.getLogger("ssl_models.import_checkpoint")


@dataclass(frozen=True, kw_only=True)
class ImportConfig:
    """The settings of import_checkpoint.py."""

    file: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="FILE")]
    """A checkpoint of CLoVE or DINOv2, of either Barlow Twins program, or of PGT, TIT or TCA; a bare ResNet; or
    VGGFace2's resnet50_ft_weight.pkl."""

    output_dir: str
    """Where the weights are written."""

    output_stride: int | None = None
    """16 for a network that was trained with a dilated last stage, which no shape shows. Unset: as the
    arguments in a checkpoint of CLoVE say, else 32."""

    def __post_init__(self) -> None:
        require_range(self, "output_stride", low=1, high=64)


def main(config: ImportConfig) -> None:
    """Read the checkpoint, and write its network into the output folder."""
    from ssl_models.methods.readers import readers
    from ssl_models.weights.delivery import export_run, loading_instructions
    from ssl_models.weights.importing import at_trained_stride, recognise
    from ssl_models.weights.pickles import read_pickled

    file = Path(config.file).expanduser()
    folder = Path(config.output_dir).expanduser().absolute()
    check_folder(folder, "imported weights")
    pickled = read_pickled(file)
    kind, imported = recognise(pickled.tensors, readers(), file)

    spec = imported.metadata.backbone
    is_resnet = imported.metadata.kind == "backbone" and spec.image_size is None
    if is_resnet:
        spec = at_trained_stride(imported, pickled.arguments, config.output_stride)
    else:
        refuse_unused(config, "output_stride", "a ResNet")
    settings = {**imported.metadata.settings, "imported_from": file.name}
    metadata = replace(imported.metadata, backbone=spec, settings=settings)

    with claim_folder(folder, "imported weights"):
        export_run(folder, imported.model.state_dict(), metadata)
    at_stride = f" at stride {spec.output_stride}" if spec.output_stride else ""
    log.info(f"{file} is {kind}, with {spec.name}{at_stride}.")
    log.info(loading_instructions(folder, metadata))


if __name__ == "__main__" and is_main_process():
    run_command(main, lambda: parse_flags(ImportConfig, sys.argv[1:], __doc__), resumable=False)
