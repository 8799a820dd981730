"""How training rendered its records, kept beside the weights for the audit to reuse."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from memguard._common.files import write_text, writing
from memguard._common.stored import FORMAT_VERSION, read_stored
from memguard.data.options import DataOptions, is_template_file
from memguard.data.public_list import checked, from_anywhere
from memguard.resuming import earlier_setting

_FILE, _TEMPLATE = "memguard_rendering.json", "memguard_template.jinja"
_SAVED = ("text_field", "template", "supervise", "instruction", "max_length", "text_unit")
# Earlier releases did not save these. They read records otherwise, so `finetuned` stays False.
_LATER = ("ignore", "date", "finetuned")


def save_options(options: DataOptions, model_folder: Path) -> None:
    saved = {name: getattr(options, name) for name in (*_SAVED, *_LATER)}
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
            saved |= {name: stored[name] for name in _LATER if name in stored}
        if saved["template"] == _TEMPLATE:
            saved["template"] = str(path.with_name(_TEMPLATE))
    given = {name: value for name, value in given.items() if value is not None}
    if given.get("template", saved.get("template")) != saved.get("template"):
        saved.pop("finetuned", None)  # what this template drops may have had a loss
    if "ignore" in given:
        given["ignore"] = (*saved.get("ignore", ()), *given["ignore"])
    return DataOptions(**saved | given)


def resumed(options: DataOptions | None, out: Any, *, overwrite: bool) -> DataOptions:
    """With the date of the job that is unfinished in `out`, so that its records render alike."""
    options = options or DataOptions()
    if out is None or overwrite or options.date:
        return options
    return replace(options, date=earlier_setting(Path(out).expanduser(), "date"))
