"""A long job resumes only with the inputs that it began with."""

import hmac
import json
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any

from memguard._common.errors import InputError
from memguard._common.files import write_text
from memguard._common.output import WORK
from memguard._common.stored import FORMAT_VERSION, check_format


def record_inputs(
    work: Path, settings: dict[str, Any], contents: dict[str, bytes], *, name: str = "inputs"
) -> None:
    """Store the inputs in the `work` folder or, if some are there, name those that differ.

    `contents` holds digests, which are stored only under a key drawn for this job.
    """
    path = work / f"{name}.json"

    def inputs(key: str) -> dict[str, Any]:
        keyed = {name: hmac.digest(key.encode(), d, "sha256").hex() for name, d in contents.items()}
        return dict(json.loads(json.dumps(settings | keyed)))

    if not path.exists():
        key = secrets.token_hex(16)
        stored = {"format_version": FORMAT_VERSION, "key": key, "inputs": inputs(key)}
        write_text(path, json.dumps(stored), private=True)
        return
    try:
        stored = json.loads(path.read_text(encoding="utf-8"))
        check_format(stored, path)
        before, now = stored["inputs"], inputs(stored["key"])
    except (json.JSONDecodeError, UnicodeError, KeyError, TypeError):
        raise InputError(
            f"{work.parent}: the unfinished job there is damaged. Start again with --overwrite."
        ) from None
    # A job that an earlier release began knows nothing of the settings added since.
    if changed := [name for name in now if before.get(name, now[name]) != now[name]]:
        raise InputError(
            f"{work.parent} holds an unfinished job, and these have changed since: "
            f"{', '.join(changed)}. Restore them to resume, or start again with --overwrite."
        )


def earlier_setting(folder: Path, name: str) -> Any:
    """As the unfinished job in an output folder has it. `record_inputs` reports any damage."""
    for path in (folder / WORK).glob("*inputs.json"):
        with suppress(OSError, ValueError, KeyError, TypeError):
            return json.loads(path.read_bytes())["inputs"][name]
    return None
