"""How to read and render a data set."""

import os
import string
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, get_args

from memguard.data.tasks import HUB_SETS, TASKS
from memguard.errors import InputError

Supervise = Literal["answers", "all"]
TextUnit = Literal["line", "paragraph", "file"]

NAMED_TEMPLATES = ("auto", "plain", "alpaca", "chat", "chatml", "roles", *sorted(TASKS))


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """How records were turned into training text.

    Attributes:
        text_field: The field that holds the text, where that is not clear.
        template: One of auto, plain, alpaca, chat, chatml and roles; a data set of
            the thesis, such as xsum; the path of a Jinja chat
            template; or a format such as "Q: {question}\\nA: {answer}", whose last field is the
            answer.
        supervise: Test only "answers" and assistant turns, or "all" but system text.
        instruction: False leaves out the instruction, prompt or system turn: domain adaptation.
        max_length: The number of tokens at which training cut each record.
        max_records: Read only this many, from the start.
        text_unit: What makes one record in a .txt file.
        split: Which split of a `datasets` data set to read.
        held_out_split: Which split holds the held-out records.
    """

    text_field: str | None = None
    template: str = "auto"
    supervise: Supervise = "answers"
    instruction: bool = True
    max_length: int | None = None
    max_records: int | None = None
    text_unit: TextUnit = "line"
    split: str = "train"
    held_out_split: str | None = None

    def __post_init__(self) -> None:
        for name, choices in (("supervise", Supervise), ("text_unit", TextUnit)):
            if getattr(self, name) not in get_args(choices):
                raise InputError(f"{name} must be one of {', '.join(get_args(choices))}.")
        if self.max_length is not None and self.max_length < 2:
            raise InputError("max_length must be at least 2.")
        if self.max_records is not None and self.max_records < 1:
            raise InputError("max_records must be at least 1.")
        if not (self.template in NAMED_TEMPLATES or self.is_template_file or self.format_fields):
            raise InputError(
                f"--template must be one of {', '.join(NAMED_TEMPLATES)}, a Jinja file that "
                "exists, or a format with {fields} in it."
            )
        if self.text_field and (self.format_fields or self.template in TASKS):
            raise InputError("This --template names its own fields. Leave --text-field out.")

    def for_data(self, records: object) -> "DataOptions":
        """A data set of the thesis that is given by name brings its template."""
        is_named = isinstance(records, str) and records in HUB_SETS and not os.path.exists(records)
        return (
            replace(self, template=str(records)) if is_named and self.template == "auto" else self
        )

    def for_held_out(self, records: Any, held_out: Any) -> "tuple[Any, DataOptions] | None":
        """The held-out records, if there are any, and how to read all of them."""
        if held_out is None and self.held_out_split is None:
            return None
        options = replace(self, split=self.held_out_split or self.split, max_records=None)
        return records if held_out is None else held_out, options

    @cached_property
    def is_template_file(self) -> bool:
        return self.template not in NAMED_TEMPLATES and os.path.isfile(self.template)

    @cached_property
    def format_parts(self) -> list[tuple[str, str | None]]:
        """A format template as pairs of fixed text and the field that follows it."""
        if self.is_template_file:
            return []
        try:
            return [part[:2] for part in string.Formatter().parse(self.template)]
        except ValueError as error:
            raise InputError(f"--template is not a valid format ({error}).") from None

    @property
    def format_fields(self) -> tuple[str, ...]:
        return tuple(field for _, field in self.format_parts if field)

    @property
    def named_fields(self) -> tuple[str, ...]:
        if self.template in TASKS:
            return TASKS[self.template].fields
        return (self.text_field,) if self.text_field else self.format_fields
