"""CSV files as spreadsheets and people save them."""

import csv
import io
import json
import unicodedata
from pathlib import Path

from ssl_models.errors import UserError

MAX_BYTES = 256 << 20

Row = list[str]


def read_under_each_separator(file: Path, flag: str) -> list[list[Row]]:
    """The caller knows what the cells should hold, and so which of these tables is the real one."""
    try:
        if file.stat().st_size > MAX_BYTES:
            raise UserError(f"{flag} {file} is larger than {MAX_BYTES:,} bytes, the limit.")
        content = file.read_bytes()
        text = content.decode(json.detect_encoding(content))
        return [
            [
                [cell.strip() for cell in row]
                for row in csv.reader(io.StringIO(text, newline=None), delimiter=x, skipinitialspace=True)
            ]
            for x in ",;\t|"
            if x in text
        ]
    except OSError as error:
        raise UserError(f"{flag} is {file}, which cannot be read: {error.strerror}.") from None
    except (UnicodeError, csv.Error) as error:
        raise UserError(f"{flag} {file} is not CSV text ({error}). Save it as 'CSV UTF-8'.") from None


def plain_name(name: str) -> str:
    """Spreadsheets drop leading zeros, people write spaces for underscores, and macOS splits accents off letters."""
    name = " ".join(unicodedata.normalize("NFC", name).replace("_", " ").split()).casefold()
    return name.lstrip("0") or "0" if name.isdecimal() else name
