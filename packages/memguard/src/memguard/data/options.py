"""How to read and render a data set, and how that is kept beside the weights for an audit."""

import datetime
import json
import os
import re
import shutil
import string
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal, get_args

from pydantic import BaseModel

from memguard._common.errors import InputError
from memguard._common.files import write_text, writing
from memguard._common.stored import FORMAT_VERSION, read_stored
from memguard._common.text import read_text
from memguard.data.tasks import HUB_SETS, TASKS

Entries = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
Supervise = Literal["answers", "all"]
TextUnit = Literal["line", "paragraph", "file"]
NAMED_TEMPLATES = ("auto", "plain", "alpaca", "chat", "chatml", "roles", *sorted(TASKS))
_ROLES = ("system", "tools", "user", "assistant", "reasoning", "tool", "text")
_FORMS = "a file, a folder, field:NAME, role:NAME, pattern:REGEX or @list.txt"
_FILE, _TEMPLATE = "memguard_rendering.json", "memguard_template.jinja"


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """How records were turned into training text. An invalid value raises `InputError`.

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
        object.__setattr__(self, "public", public_entries(self.public))
        object.__setattr__(self, "ignore", _checked_ignore(self.ignore))
        if self.date is not None:
            try:
                object.__setattr__(self, "date", str(datetime.date.fromisoformat(str(self.date))))
            except ValueError:
                raise InputError("--date must be a day, written as YYYY-MM-DD.") from None
        if self.supervise and self.supervise not in get_args(Supervise):
            raise InputError("supervise must be one of answers, all.")
        if self.text_unit not in get_args(TextUnit):
            raise InputError("text_unit must be one of line, paragraph, file.")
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


def fits_glob(name: str, pattern: str) -> bool:
    """Whether a glob of --ignore names it. Brackets may be a part of the name itself."""
    return name == pattern or fnmatchcase(name, pattern)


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


def format_fields(template: str) -> tuple[str, ...]:
    """Those that a format such as "Q: {question}" names. Any other template has none."""
    if template in NAMED_TEMPLATES or is_template_file(template):
        return ()
    try:
        return tuple(field for _, field, *_ in string.Formatter().parse(template) if field)
    except ValueError as error:
        raise InputError(f"--template is not a valid format ({error}).") from None


def format_wording(template: str) -> list[str]:
    """A format's fixed text before each field, and after the last."""
    wording = [""]
    for fixed, field, *_ in string.Formatter().parse(template):
        wording[-1] += fixed
        wording += [""] * bool(field)
    return wording


def public_entries(entries: Entries, name: str = "--public") -> tuple[str, ...]:
    """The entries of `--public`, each once, with those of any @list.txt in its place."""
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
            found.append(_checked_entry(os.fspath(entry), place))
    return tuple(dict.fromkeys(found))


def _saved_list(path: Path) -> list[str]:
    entries = []
    for number, line in enumerate(map(str.strip, read_text(path).splitlines()), 1):
        if line and not line.startswith("#"):
            if line.startswith("@"):
                raise InputError(f"{path}, line {number}: a list cannot name another. Give both.")
            if split_entry(line)[0] == "file":
                line = str(path.parent / os.path.expanduser(line))
            entries.append(_checked_entry(line, f"{path}, line {number}"))
    return entries


def _checked_entry(entry: str, place: str) -> str:
    kind, value = split_entry(entry)
    if not value.strip():
        raise InputError(f"{place}: it names nothing. Give {_FORMS}.")
    if kind == "role" and value not in _ROLES:
        raise InputError(f"{place}: no such role. Choose one of {', '.join(_ROLES)}.")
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


def split_entry(entry: str) -> tuple[str, str]:
    """Its kind (field, role, pattern or file) and its value."""
    kind, colon, value = entry.partition(":")
    return (kind, value) if colon and kind in ("field", "role", "pattern") else ("file", entry)


class _Saved(BaseModel, extra="forbid"):
    """The options that lie beside a model's weights."""

    format_version: int = FORMAT_VERSION
    text_field: str | None
    template: str
    supervise: Supervise | None
    instruction: bool
    max_length: int | None
    text_unit: TextUnit
    # Earlier releases did not save these, and read records otherwise: `finetuned` stays False.
    ignore: tuple[str, ...] = ()
    date: str | None = None
    finetuned: bool = False
    public: tuple[str, ...] = ()


def save_options(options: DataOptions, model_folder: Path) -> None:
    saved = _Saved.model_validate(options, from_attributes=True)
    saved.public = tuple(  # an audit may run in another folder
        os.path.abspath(os.path.expanduser(entry)) if split_entry(entry)[0] == "file" else entry
        for entry in saved.public
    )
    if is_template_file(options.template):
        with writing(model_folder):
            shutil.copyfile(options.template, model_folder / _TEMPLATE)
        saved.template = _TEMPLATE
    write_text(model_folder / _FILE, json.dumps(dict(saved), indent=1))


def options_for(model: str | Path | None, **given: Any) -> DataOptions:
    """The options that `memguard finetune` saved with `model`, under any that are given."""
    given = {name: value for name, value in given.items() if value is not None}
    if model is None or not (path := Path(model).expanduser() / _FILE).is_file():
        return DataOptions(**given)
    with read_stored(path, _FILE, "the data options that `memguard finetune` saved") as stored:
        saved = _Saved.model_validate(stored)
    if "public" not in given:
        public_entries(
            saved.public, f"{path} names what was public in training (--public replaces that)"
        )
    if saved.template == _TEMPLATE:
        saved.template = str(path.with_name(_TEMPLATE))
    # What another template drops may have had a loss.
    saved.finetuned &= given.get("template", saved.template) == saved.template
    given["ignore"] = (*saved.ignore, *given.get("ignore", ()))
    return DataOptions(**saved.model_dump(exclude={"format_version"}) | given)
