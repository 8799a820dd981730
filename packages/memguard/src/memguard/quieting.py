"""Keeping transformers' warnings and errors from reaching the user raw."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import transformers

from memguard.errors import InputError, first_line


@contextmanager
def quiet() -> Iterator[None]:
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)


@contextmanager
def explained(name: str, what: str) -> Iterator[None]:
    """Replace the libraries' warnings and many kinds of error with one message."""
    try:
        with quiet():
            yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{name}: the {what} did not load ({first_line(error)}). "
            "Check the name or path, and that its files are whole."
        ) from error
