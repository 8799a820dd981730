"""The shell of every command line: --version, exit codes, and errors as one message."""

import ctypes
import errno
import io
import os
import re
import sys
import tomllib
import traceback
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, NoReturn

import typer

from . import PACKAGE
from .errors import InputError, failed_import, printable

BAD_INPUT = 2
CRASHED = 70
# On a CPU, torch has no class for this error.
_OUT_OF_MEMORY = re.compile("out of memory|can't allocate memory|not enough memory")


def program(summary: str, version: str) -> typer.Typer:
    app = typer.Typer(
        help=summary,
        no_args_is_help=True,
        add_completion=False,
        # A traceback with local variables would print the user's data.
        pretty_exceptions_enable=False,
    )

    def show_version(asked: bool) -> None:
        if asked:
            print(f"{PACKAGE} {version}")
            raise typer.Exit

    flag = typer.Option("--version", callback=show_version, is_eager=True, help="Show the version.")

    @app.callback()
    def options(version: Annotated[bool, flag] = False) -> None: ...

    return app


def run(
    app: typer.Typer,
    *,
    exit_codes: Mapping[type[Exception], int] = {},
    to_save_memory: str | None = None,
    private: bool = False,
) -> None:
    """Run the command that the user typed.

    Args:
        exit_codes: The package's own errors, which are shown as one message too.
        to_save_memory: The remedy to give when memory runs out.
        private: Leave out a crash's message, which may quote the user's data.
    """
    keep_freed_memory()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name that the terminal cannot spell must not turn a result into a crash.
        sys.stdout.reconfigure(errors="backslashreplace")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        try:
            app(prog_name=PACKAGE)
        finally:
            sys.stdout.flush()
    except Exception as error:
        for kind, code in {**exit_codes, InputError: BAD_INPUT}.items():
            if isinstance(error, kind):
                _fail(str(error), code)
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            # stdout may be what is full, and Python would try it again as it exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            place = error.filename or "The output"
            _fail(f"{place}: cannot write it ({error.strerror}). Free some space.")
        if to_save_memory and (isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error))):
            _fail(f"Out of memory. {to_save_memory}")
        if failure := failed_import(error):
            _fail(failure)
        if private:
            traceback.print_tb(error.__traceback__)
        else:
            traceback.print_exception(error)
        # Python's own status would be 1, which is a verdict.
        _fail(f"stopped by an unexpected {type(error).__name__}.", CRASHED)


def _fail(message: str, code: int = BAD_INPUT) -> NoReturn:
    print(printable(f"{PACKAGE}: {message}"), file=sys.stderr)
    sys.exit(code)


def setting_value(text: str) -> Any:
    """The VALUE of `--set NAME=VALUE`, as TOML reads it, or else as text."""
    with suppress(ValueError, RecursionError):
        return tomllib.loads(f"value = {text.lower()}")["value"]
    for number in (int, float):  # TOML refuses 08 and .5
        with suppress(ValueError):
            return number(text)
    return text


def is_main_process() -> bool:
    """Under torchrun, only the first process speaks."""
    return os.environ.get("RANK", "0") == "0"


def keep_freed_memory() -> None:
    """glibc hands each batch's tensors back to the system, and faults them in again on the next."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        trim_threshold, mmap_threshold = -1, -3
        libc.mallopt(trim_threshold, 2**30)
        libc.mallopt(mmap_threshold, 2**25)
