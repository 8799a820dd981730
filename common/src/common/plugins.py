"""Importing the FILE.py in which a user defines a system or a task."""

import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from .errors import InputError


def import_file(file: str | Path) -> ModuleType:
    """Through `sys.path`, which worker processes inherit and need to unpickle what it defines."""
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise InputError(f"{path}: there is no such file.")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    importlib.invalidate_caches()
    spec = None if "." in path.stem else importlib.util.find_spec(path.stem)
    if spec is None or Path(spec.origin or "").resolve() != path:
        raise InputError(f"{path}: the name {path.stem} is taken or cannot be imported. Rename it.")
    try:
        return importlib.import_module(path.stem)
    except (SyntaxError, ImportError) as error:
        raise InputError(f"{path}: cannot import it: {error}") from error
