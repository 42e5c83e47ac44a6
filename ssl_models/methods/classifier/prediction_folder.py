"""A folder of predicted classes: the table, the files that could not be read, and a record of what wrote them."""

import csv
import hashlib
import json
from pathlib import Path
from typing import Any

from ssl_models.core.errors import UserError, check_format_version
from ssl_models.core.storage import write_atomically, writing_to
from ssl_models.data.formats.spreadsheets import LITERAL, as_csv
from ssl_models.weights.classifiers import Classes

FORMAT_VERSION = 1
RECORD_FILE = "classes.json"
PREDICTIONS_FILE = "predictions.csv"
UNREADABLE_FILE = "unreadable.csv"
LOGITS_FOLDER = "logits"
COLUMNS = ("file", "class", "confidence")
PROBABILITY_PREFIX = "probability_"


class PredictionFolder:
    """The folder into which one classifier's predictions go. Only the main process uses it.

    Args:
        path: Where it is.
        digest: That of the classifier's weights and preprocessing.
        classes: The classifier's.
    """

    def __init__(self, path: Path, digest: str, classes: Classes) -> None:
        self._path = path
        self._classifier = {"digest": digest, "classes": list(classes.names)}
        self._own_tables: list[str] = []

    def open(self) -> None:
        """Refuse another classifier's folder, and one whose table the user has edited. Then mark it as this job's."""
        file = self._path / RECORD_FILE
        if file.exists():
            try:
                record = json.loads(file.read_bytes())
                check_format_version(record["format_version"], FORMAT_VERSION, file)
                is_same_classifier = record["classifier"] == self._classifier
                self._own_tables = record["table_checksums"]
            except (ValueError, KeyError, TypeError) as error:
                raise UserError(f"{file} is damaged ({error!r}). Give another --output-dir.") from None
            if not is_same_classifier:
                raise UserError(f"{self._path} holds another classifier's predictions. Give another --output-dir.")
        self._refuse_edited_table()
        self._write_record()

    def write(self, table: bytes, unreadable: list[str]) -> None:
        """Write predictions.csv and, if there are any, the names of the `unreadable` files."""
        self._refuse_edited_table()
        checksum = hashlib.sha256(table).hexdigest()
        if checksum not in self._own_tables:
            self._own_tables.append(checksum)
            self._write_record()
        write_atomically(self._path / PREDICTIONS_FILE, table)
        if unreadable:
            write_atomically(self._path / UNREADABLE_FILE, as_csv([name] for name in ["file", *unreadable]))
        else:
            with writing_to(self._path):
                (self._path / UNREADABLE_FILE).unlink(missing_ok=True)

    def _refuse_edited_table(self) -> None:
        file = self._path / PREDICTIONS_FILE
        if file.exists() and hashlib.sha256(file.read_bytes()).hexdigest() not in self._own_tables:
            raise UserError(f"{file} has been edited, and would be replaced. Move it, or give another --output-dir.")

    def _write_record(self) -> None:
        record = {"format_version": FORMAT_VERSION, "classifier": self._classifier, "table_checksums": self._own_tables}
        write_atomically(self._path / RECORD_FILE, json.dumps(record, indent=2).encode())


def read_predictions(folder: Path) -> list[dict[str, Any]]:
    """Return the rows of a folder's predictions.csv, with numbers as floats, and texts as they were before any mark."""

    def parsed(column: str, cell: str) -> str | float:
        return cell.removeprefix(LITERAL) if column in ("file", "class") else float(cell)

    with (folder / PREDICTIONS_FILE).open(encoding="utf-8", errors="surrogateescape", newline="") as file:
        return [{column: parsed(column, cell) for column, cell in row.items()} for row in csv.DictReader(file)]
