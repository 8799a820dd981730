"""The JSON files that one release writes and every later one opens."""

import hashlib
import importlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import UnionType
from typing import Any

from . import PACKAGE
from .errors import InputError
from .files import PathLike

FORMAT_VERSION = 1


def stamped(value: Mapping[str, Any], *libraries: str) -> dict[str, Any]:
    """With the format's version, and those of this package and of `libraries`."""
    versions = {name: importlib.import_module(name).__version__ for name in (PACKAGE, *libraries)}
    return {"format_version": FORMAT_VERSION, "versions": versions, **value}


def to_json(value: Any, *, indent: int | None = 1, allow_nan: bool = True) -> str:
    """A caller's settings and metrics may hold NumPy's numbers, or any object."""

    def plain(other: Any) -> Any:
        return other.tolist() if hasattr(other, "tolist") else str(other)

    return json.dumps(value, indent=indent, allow_nan=allow_nan, default=plain) + "\n"


def weights_hash(model: Any) -> str:
    """How a run names the torch model that it started from."""
    digest = hashlib.sha256()
    for value in model.state_dict().values():
        digest.update(value.numpy().tobytes())
    return digest.hexdigest()


def check_format(stored: Mapping[str, Any], place: object) -> None:
    if stored["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"{place} has format_version {stored['format_version']}, and this {PACKAGE} reads up "
            f"to {FORMAT_VERSION}. Upgrade {PACKAGE}."
        )


def read_json(path: Path, *keys: str, **kinds: type | UnionType) -> dict[str, Any]:
    """A stored file that has these `keys`, and these `kinds` of value."""
    with read_stored(path, path.name, f"a file that {PACKAGE} wrote") as stored:
        missing = [key for key in keys if key not in stored]
        missing += [key for key, kind in kinds.items() if not isinstance(stored.get(key), kind)]
    if missing:
        raise InputError(f"{path} is damaged: it has no valid {missing[0]!r}.")
    return stored


@contextmanager
def read_stored(place: PathLike, name: str, what: str) -> Iterator[dict[str, Any]]:
    """Yield the JSON file `place`, or `place`/`name`. A wrong shape in the block is bad input."""
    path = stored_path(place, name)
    with reading(path, what):
        stored = json.loads(path.read_bytes())
        check_format(stored, path)
        yield stored


def stored_path(place: PathLike, name: str) -> Path:
    path = Path(place).expanduser()
    return path / name if path.is_dir() else path


@contextmanager
def reading(path: Path, what: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Give {what}.") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise InputError(f"{path} is damaged, or is not {what}.") from None
