"""The command line. Anything that imports torch is imported late, to keep --help quick."""

import ctypes
import errno
import io
import os
import sys
import traceback
from typing import Annotated

import typer

import memguard
from memguard.cli import auditing, cleaning, tuning
from memguard.errors import failed_import

_CRASHED = 70

app = typer.Typer(
    help="Find and limit what a fine-tuned language model memorises.",
    no_args_is_help=True,
    add_completion=False,
    # A traceback with local variables would print record text.
    pretty_exceptions_enable=False,
)

for command in (
    auditing.audit,
    auditing.inspect,
    cleaning.plant,
    cleaning.clean,
    cleaning.diff,
    tuning.finetune,
    tuning.compare,
    tuning.demo,
):
    app.command()(command)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"memguard {memguard.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None: ...


def _keep_freed_memory() -> None:
    """glibc hands each batch's logits back to the system, and faults them in again on the next."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        trim_threshold, mmap_threshold = -1, -3
        libc.mallopt(trim_threshold, 2**29)
        libc.mallopt(mmap_threshold, 2**25)


def _run() -> None:
    """Results that are redirected to a file may meet a full disk too."""
    try:
        try:
            app(prog_name="memguard")
        finally:
            sys.stdout.flush()
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        # Or Python would try to write what is left as it exits, and fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        place = error.filename or "The output"
        raise memguard.InputError(
            f"{place}: cannot write it ({error.strerror}). Free some space."
        ) from error


def main() -> None:
    _keep_freed_memory()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name that the terminal cannot spell must not turn a verdict into a crash.
        sys.stdout.reconfigure(errors="backslashreplace")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        _run()
    except (memguard.InputError, memguard.UnfinishedError) as error:
        print(f"memguard: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, memguard.InputError) else 3)
    except Exception as error:
        if failure := failed_import(error):
            print(f"memguard: {failure}", file=sys.stderr)
            sys.exit(2)
        # Python's own status would be 1, the gate's "fail", and its message may quote a record.
        traceback.print_tb(error.__traceback__)
        print(f"memguard: stopped by an unexpected {type(error).__name__}.", file=sys.stderr)
        sys.exit(_CRASHED)
