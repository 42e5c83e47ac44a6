"""Which script trains a run, so that a changed script does not take over the run of the earlier one."""

import ast
import hashlib
import sys
from pathlib import Path
from typing import TypedDict

from ssl_models.training.run_folder import PACKAGE_FOLDER

_SCRIPT_FOLDERS = (PACKAGE_FOLDER / "scripts", PACKAGE_FOLDER.with_name("scripts"))
"""Where the shipped scripts lie in an installed wheel, and in a clone."""


class ScriptIdentity(TypedDict):
    """A script, as a run stores it."""

    name: str

    digest: str
    """Covers its code and that of the modules that it imports from its own folder, without comments and docstrings."""

    package_digest: str | None
    """Covers the source of ssl_models. It is None unless the script lies among the shipped ones."""


def identify_script(file_name: str) -> ScriptIdentity | None:
    """Return the identity of the script in this file, or None for a module of ssl_models or a notebook's cell."""
    script = Path(file_name).resolve()
    is_shipped = script.parent in _SCRIPT_FOLDERS
    if not script.is_file() or (script.is_relative_to(PACKAGE_FOLDER) and not is_shipped):
        return None

    code = [_code_of(file) for file in [script, *_modules_beside(script)]]
    return ScriptIdentity(
        name=script.name,
        digest=hashlib.sha256("\0".join(code).encode()).hexdigest(),
        package_digest=_package_digest() if is_shipped else None,
    )


def is_same_script(earlier: ScriptIdentity | None, now: ScriptIdentity | None) -> bool:
    """Return whether both have the same code. A copy under another name has."""
    if earlier is None or now is None:
        return earlier is now
    return earlier["digest"] == now["digest"]


def is_upgrade(earlier: ScriptIdentity | None, now: ScriptIdentity | None) -> bool:
    """Return whether a shipped script has changed together with the package. Its runs must still continue."""
    if now is None or now["package_digest"] is None:
        return False
    if earlier is None:
        return True
    is_same_shipped_script = earlier["package_digest"] is not None and earlier["name"] == now["name"]
    return is_same_shipped_script and earlier["package_digest"] != now["package_digest"]


def _modules_beside(script: Path) -> list[Path]:
    """Return the files of the loaded modules and packages that Python has found in the script's own folder."""
    files = set()
    for name, module in list(sys.modules.items()):
        file_name = getattr(module, "__dict__", {}).get("__file__")  # A lazy module would answer `getattr` by loading.
        top_name = name.partition(".")[0]
        if not isinstance(file_name, str) or not file_name.endswith(".py") or top_name == "ssl_models":
            continue
        if file_name.startswith(str(script.with_name(top_name))):
            files.add(Path(file_name))
    return sorted(files - {script})


def _code_of(file: Path) -> str:
    """Return a Python file's code in a standard layout, without its comments and docstrings."""
    tree = ast.parse(file.read_bytes())
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            node.body = [statement for statement in node.body if not _is_docstring(statement)]
    return ast.unparse(tree)


def _is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _package_digest() -> str:
    digest = hashlib.sha256()
    for file in sorted(PACKAGE_FOLDER.rglob("*.py")):
        if file.parent not in _SCRIPT_FOLDERS:
            digest.update(file.read_bytes())
    return digest.hexdigest()
