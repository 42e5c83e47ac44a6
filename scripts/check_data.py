"""Read every image of a data set ahead of a long run, and report its counts, sizes, classes and bad files.

python scripts/check_data.py --data FOLDER

The status is 1 if any image cannot be read.
"""

import json
import logging
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

from ssl_models.config.command_line import parse_flags
from ssl_models.config.shared import DataConfig
from ssl_models.console import is_main_process, with_progress
from ssl_models.errors import UserError
from ssl_models.storage import write_atomically
from ssl_models.training.command import run_command

log = logging.getLogger("ssl_models.check_data")


@dataclass(frozen=True, kw_only=True)
class CheckConfig:
    data: str
    """Whatever a training script takes as --data."""

    split: str | None = None
    """Check only this split. Unset: all of them."""

    image_column: str | None = None
    """The column of a table that holds the images. Unset: found by its type or name."""

    label_column: str | None = None
    """The column of a table that holds the labels. Unset: found by its type or name."""

    num_workers: int | None = None
    """Decoding processes. Unset: one for each core."""

    json: Path | None = None
    """Also write the report to this file."""


def main(config: CheckConfig) -> None:
    from ssl_models.data.check import describe, inspect_images, summarize
    from ssl_models.data.sources import open_source, refuse_table_settings
    from ssl_models.data.splits import WHOLE, training_split
    from ssl_models.training.hardware import cores_per_process

    data = DataConfig(
        data=config.data,
        image_column=config.image_column,
        label_column=config.label_column,
        num_workers=config.num_workers,
    )
    source = open_source(config.data, data)
    refuse_table_settings(data, source)
    one_split = config.split is not None or WHOLE in source.splits
    reports = {}
    for split in [training_split(source.splits, config.split, config.data)] if one_split else sorted(source.splits):
        images = source.splits[split]()
        findings = inspect_images(images, cores_per_process() if data.num_workers is None else data.num_workers)
        reports[split or "all"] = report = summarize(images, with_progress(findings, len(images), "Images read"))
        log.info("\n".join([f"{config.data} ({split})" if split else config.data, *describe(report)]))
    if config.json is not None:
        write_atomically(config.json, json.dumps({name: asdict(x) for name, x in reports.items()}, indent=2).encode())
    if broken := sum(len(report.broken) for report in reports.values()):
        raise UserError(f"{broken:,} image(s) cannot be read. Mend or remove them; training would use others instead.")


if __name__ == "__main__" and is_main_process():
    run_command(main, lambda: parse_flags(CheckConfig, sys.argv[1:], __doc__), resumable=False)
