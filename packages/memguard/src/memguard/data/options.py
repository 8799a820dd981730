"""How to read and render a data set, and how that is kept beside the weights for an audit."""

import datetime
import json
import os
import re
import shutil
import string
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, get_args

from memguard._common.errors import InputError
from memguard._common.files import write_text, writing
from memguard._common.stored import FORMAT_VERSION, read_stored
from memguard._common.text import read_text
from memguard.data.tasks import HUB_SETS, TASKS
from memguard.resuming import earlier_setting

Entry = str | os.PathLike[str]
Entries = Entry | Iterable[Entry]

ROLES = ("system", "tools", "user", "assistant", "reasoning", "tool", "text")
_FORMS = "a file, a folder, field:NAME, role:NAME, pattern:REGEX or @list.txt"


def split_entry(entry: str) -> tuple[str, str]:
    """Its kind (field, role, pattern or file) and its value."""
    kind, colon, value = entry.partition(":")
    return (kind, value) if colon and kind in ("field", "role", "pattern") else ("file", entry)


def checked(entries: Entries, name: str = "--public") -> tuple[str, ...]:
    """Each entry once, with saved lists spelt out."""
    given = [entries] if isinstance(entries, str | os.PathLike) else entries
    if not isinstance(given, Iterable) or isinstance(given, Mapping):
        raise InputError(f"{name} must be a list of entries, each {_FORMS}.")
    found = []
    for number, entry in enumerate(given, 1):
        place = f"{name}, entry {number}"
        if not isinstance(entry, str | os.PathLike):
            # YAML reads `role: system` as a mapping.
            raise InputError(f"{place}: not a string. Give {_FORMS}, with no space after a colon.")
        if isinstance(entry, str) and entry.startswith("@"):
            found += _saved_list(Path(entry[1:]).expanduser())
        else:
            found.append(_checked(os.fspath(entry), place))
    return tuple(dict.fromkeys(found))


def from_anywhere(entry: str) -> str:
    """The same entry, whatever the working directory."""
    return os.path.abspath(os.path.expanduser(entry)) if split_entry(entry)[0] == "file" else entry


def _saved_list(path: Path) -> list[str]:
    lines = read_text(path).splitlines()
    entries = []
    for number, line in enumerate(map(str.strip, lines), 1):
        if line and not line.startswith("#"):
            if line.startswith("@"):
                raise InputError(f"{path}, line {number}: a list cannot name another. Give both.")
            if split_entry(line)[0] == "file":
                line = str(path.parent / os.path.expanduser(line))
            entries.append(_checked(line, f"{path}, line {number}"))
    return entries


def _checked(entry: str, place: str) -> str:
    kind, value = split_entry(entry)
    if not value.strip():
        raise InputError(f"{place}: it names nothing. Give {_FORMS}.")
    if kind == "role" and value not in ROLES:
        raise InputError(f"{place}: no such role. Choose one of {', '.join(ROLES)}.")
    if kind == "pattern":
        try:
            re.compile(value)
        except (re.error, OverflowError, RecursionError):
            raise InputError(
                f"{place}: not a valid regular expression. "
                "Escape brackets and signs with a backslash."
            ) from None
    if kind == "file" and not os.path.exists(os.path.expanduser(value)):
        # Anything but a path may be the text itself, given by mistake.
        name = f" {value}" if re.fullmatch(r"[^\s@]+\.[a-z]{2,7}", value) else ""
        raise InputError(f"{place}: there is no such file or folder{name}. Give {_FORMS}.")
    return entry


Supervise = Literal["answers", "all"]
TextUnit = Literal["line", "paragraph", "file"]
NAMED_TEMPLATES = ("auto", "plain", "alpaca", "chat", "chatml", "roles", *sorted(TASKS))


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """How records were turned into training text.

    Attributes:
        text_field: The field that holds the text, where that is not clear.
        template: One of auto, plain, alpaca, chat, chatml and roles; a data set of the thesis,
            such as xsum; the path of a Jinja chat template; or a format such as
            "Q: {question}\\nA: {answer}", whose last field is the answer.
        supervise: Whether "all" turns had a loss, or only the "answers". By default an audit
            tests all, and `finetune` and `compare` train on answers.
        instruction: False leaves out the instruction, prompt or system turn: domain adaptation.
        max_length: The number of tokens at which training cut each record.
        max_records: Read only this many, from the start.
        text_unit: What makes one record in a .txt file.
        split: Which split of a `datasets` data set to read.
        held_out_split: Which split holds the held-out records.
        public: What the model is meant to learn: files or folders, "field:NAME", "role:NAME",
            "pattern:REGEX", or "@list.txt" for a file with one such entry a line.
        ignore: What training did not use: globs of files and subfolders, and "field:NAME".
        date: The day of training, as YYYY-MM-DD, for a chat template that prints it. Today by
            default.
        finetuned: `memguard finetune` did the training, so text that it does not read or render
            had no loss. It is set from the options saved with the model.
    """

    text_field: str | None = None
    template: str = "auto"
    supervise: Supervise | None = None
    instruction: bool = True
    max_length: int | None = None
    max_records: int | None = None
    text_unit: TextUnit = "line"
    split: str = "train"
    held_out_split: str | None = None
    public: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    date: str | None = None
    finetuned: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "public", checked(self.public))
        object.__setattr__(self, "ignore", _checked_ignore(self.ignore))
        if self.date is not None:
            try:
                object.__setattr__(self, "date", str(datetime.date.fromisoformat(str(self.date))))
            except ValueError:
                raise InputError("--date must be a day, written as YYYY-MM-DD.") from None
        for name, choices in (("supervise", Supervise), ("text_unit", TextUnit)):
            if (getattr(self, name) or "all" * (name == "supervise")) not in get_args(choices):
                raise InputError(f"{name} must be one of {', '.join(get_args(choices))}.")
        if self.max_length is not None and self.max_length < 2:
            raise InputError("max_length must be at least 2.")
        if self.max_records is not None and self.max_records < 1:
            raise InputError("max_records must be at least 1.")
        fields = format_fields(self.template)
        if not (self.template in NAMED_TEMPLATES or is_template_file(self.template) or fields):
            raise InputError(
                f"--template must be one of {', '.join(NAMED_TEMPLATES)}, a Jinja file that "
                "exists, or a format with {fields} in it."
            )
        if self.text_field and (fields or self.template in TASKS):
            raise InputError("This --template names its own fields. Leave --text-field out.")


def _checked_ignore(given: Any) -> tuple[str, ...]:
    entries = list(given) if isinstance(given, list | tuple | set) else [given]
    entries = [os.fspath(entry) if isinstance(entry, os.PathLike) else entry for entry in entries]
    if not all(isinstance(e, str) and e.removeprefix("field:").strip() for e in entries):
        raise InputError("Each --ignore must be a glob of files, such as '*.pdf', or field:NAME.")
    return tuple(dict.fromkeys(entries))


def for_data(options: DataOptions, records: object) -> DataOptions:
    """A data set of the thesis that is given by name brings its template."""
    is_named = isinstance(records, str) and records in HUB_SETS and not os.path.exists(records)
    if is_named and options.template == "auto":
        return replace(options, template=str(records))
    return options


def for_held_out(
    options: DataOptions, records: Any, held_out: Any
) -> tuple[Any, DataOptions] | None:
    """The held-out records, if there are any, and how to read all of them."""
    if held_out is None and options.held_out_split is None:
        return None
    whole = replace(options, split=options.held_out_split or options.split, max_records=None)
    return records if held_out is None else held_out, whole


def named_fields(options: DataOptions) -> tuple[str, ...]:
    if options.template in TASKS:
        return TASKS[options.template].fields
    return (options.text_field,) if options.text_field else format_fields(options.template)


def is_template_file(template: str) -> bool:
    return template not in NAMED_TEMPLATES and os.path.isfile(template)


def format_parts(template: str) -> list[tuple[str, str | None]]:
    """A format as pairs of fixed text and the field that follows it; none for another template."""
    if template in NAMED_TEMPLATES or is_template_file(template):
        return []
    try:
        return [part[:2] for part in string.Formatter().parse(template)]
    except ValueError as error:
        raise InputError(f"--template is not a valid format ({error}).") from None


def format_fields(template: str) -> tuple[str, ...]:
    return tuple(field for _, field in format_parts(template) if field)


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
