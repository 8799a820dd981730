"""How training rendered its records, kept beside the weights for the audit to reuse."""

import json
import shutil
from pathlib import Path
from typing import Any

from memguard.data.options import DataOptions
from memguard.data.public_list import checked, from_anywhere
from memguard.data.templates import is_template_file
from memguard.files import FORMAT_VERSION, read_stored, write_text, writing

_FILE, _TEMPLATE = "memguard_rendering.json", "memguard_template.jinja"
_SAVED = ("text_field", "template", "supervise", "instruction", "max_length", "text_unit")


def save_options(options: DataOptions, model_folder: Path) -> None:
    saved = {name: getattr(options, name) for name in _SAVED}
    saved["public"] = list(map(from_anywhere, options.public))
    if is_template_file(options.template):
        with writing(model_folder):
            shutil.copyfile(options.template, model_folder / _TEMPLATE)
        saved["template"] = _TEMPLATE
    write_text(
        model_folder / _FILE, json.dumps({"format_version": FORMAT_VERSION} | saved, indent=1)
    )


def options_for(model: str | Path | None, **given: Any) -> DataOptions:
    """The options that `memguard finetune` saved with `model`, under any that are given."""
    saved = {}
    if model is not None and (path := Path(model).expanduser() / _FILE).is_file():
        with read_stored(path, _FILE, "the rendering that `memguard finetune` saved") as stored:
            saved = {name: stored[name] for name in _SAVED}
            if given.get("public") is None:
                place = f"{path} names what was public in training (--public replaces that)"
                saved["public"] = checked(stored.get("public", ()), place)
        if saved["template"] == _TEMPLATE:
            saved["template"] = str(path.with_name(_TEMPLATE))
    return DataOptions(
        **saved | {name: value for name, value in given.items() if value is not None}
    )
