"""How to read and render a data set."""

import datetime
import os
import string
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

from memguard._common.errors import InputError
from memguard.data.public_list import checked
from memguard.data.tasks import HUB_SETS, TASKS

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
