"""Files that hold a record for each sample: JSON, JSON Lines and Parquet."""

import io
import json
from typing import Any

from ssl_models.core.errors import UserError
from ssl_models.data.formats.csv_files import Row, decode_text, split_lines

Record = dict[str, Any]


def parquet_records(content: bytes, name: str) -> list[Record]:
    """Return the rows of a Parquet file, which messages call `name`."""
    import pyarrow.parquet

    try:
        return pyarrow.parquet.read_table(io.BytesIO(content)).to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{name} is not a whole Parquet file ({error}). Copy it again.") from None


def json_records(content: bytes, name: str) -> list[Record]:
    """Return the objects of a file that has one on each line, or one array of them. Messages call it `name`."""
    text = decode_text(content, "surrogateescape")
    if text.lstrip().startswith("["):
        records = parse_json(text, name)
    else:
        records = [parse_json(line, name, number) for number, line in enumerate(split_lines(text), 1) if line.strip()]
    if not all(isinstance(record, dict) for record in records):
        raise UserError(f'{name} must hold an object on each line, as in {{"file_name": "1.jpg", "label": "cat"}}.')
    return records


def parse_json(text: str, name: str, first_line: int = 1) -> Any:
    """Parse JSON that begins on `first_line` of the file `name`, or raise a `UserError` that gives the faulty line."""
    try:
        return json.loads(text.rstrip())
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise UserError(f"{name}, line {line:,}, is not whole JSON ({error.msg}). Fix or remove it.") from None
    except RecursionError:
        raise UserError(f"{name}, line {first_line:,}, is nested too deeply. Fix or remove it.") from None


def is_scalar(value: object) -> bool:
    """Return whether a value is text or a number, and so could be a label or a name."""
    return isinstance(value, str | int | float)


def as_header_and_rows(records: list[Record], list_column: str | None = None) -> tuple[Row, list[Row]]:
    """Return records as a table of text, with a column for each key that has a scalar in any of them.

    The key `list_column` may also hold lists, which become JSON.
    """

    def is_cell(key: str, value: object) -> bool:
        return is_scalar(value) or (key == list_column and isinstance(value, list))

    def as_text(value: object) -> str:
        if isinstance(value, list):
            return json.dumps(value, default=str)
        return "" if value is None else str(value)

    header = list(dict.fromkeys(key for record in records for key, value in record.items() if is_cell(key, value)))
    return header, [[as_text(record.get(key)) for key in header] for record in records]
