"""What a template is: a name, a Jinja file, or a format with {fields} in it."""

import os
import string

from memguard.data.tasks import TASKS
from memguard.errors import InputError

NAMED_TEMPLATES = ("auto", "plain", "alpaca", "chat", "chatml", "roles", *sorted(TASKS))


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
