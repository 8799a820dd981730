"""The walk over a record that changes what it says and keeps its structure."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from memguard._common.chats import ROLE_ALIASES, to_python
from memguard.data.layouts import TOKEN_FIELDS

# The keys that lead from a record to one of its values.
Keys = tuple[str, ...]

# A record's structure, which must survive a secret such as the user name "user".
_FIELD_NAME = re.compile(r"[a-z_]+")
_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython", *ROLE_ALIASES)


class Rewriter(ABC):
    """Copies a record. `marks` is the field in which records list their secrets."""

    def __init__(self, marks: str | None) -> None:
        self.marks = marks and marks.lower()

    @abstractmethod
    def text(self, text: str, keys: Keys) -> str: ...

    @abstractmethod
    def scalar(self, value: Any, keys: Keys) -> Any:
        """Anything but a string, a list or an object."""

    @abstractmethod
    def listed(self, marks: Any, keys: Keys) -> Any:
        """The whole of the field `marks`."""

    def key(self, key: Any, keys: Keys) -> Any:
        """One that is no plain field's name, and so may be a secret."""
        return self.text(key, keys) if isinstance(key, str) else self.value(key)

    def in_marks(self, keys: Keys) -> bool:
        return any(key.lower() == self.marks for key in keys)

    def value(self, value: Any, keys: Keys = ()) -> Any:
        value = to_python(value) if hasattr(value, "tolist") else value
        if isinstance(value, str):
            return self.text(value, keys)
        if isinstance(value, Mapping):
            return self._mapping(value, keys)
        if isinstance(value, list | tuple):
            items = [self.value(item, keys) for item in value]
            return items if isinstance(value, list) else tuple(items)
        return self.scalar(value, keys)

    def _mapping(self, fields: Mapping[Any, Any], keys: Keys) -> dict[Any, Any]:
        copy: dict[Any, Any] = {}
        for key, value in fields.items():
            name = key if _is_field_name(key) else self.key(key, keys)
            if name != key and (name in fields or name in copy):
                name = f"{name} {len(copy) + 1}"
            if str(key).lower() == self.marks:
                copy[name] = self.listed(value, (*keys, str(key)))
            elif _is_token_ids(key, value) or _is_tag(key, value):
                copy[name] = value
            else:
                copy[name] = self.value(value, (*keys, str(key)))
        return copy


def _is_field_name(value: Any) -> bool:
    return isinstance(value, str) and bool(_FIELD_NAME.fullmatch(value))


def _is_tag(key: Any, value: Any) -> bool:
    """`from` may also hold a sender's name."""
    return _is_field_name(value) and (
        key == "type" or (key in ("role", "from") and value in _ROLES)
    )


def _is_token_ids(key: Any, value: Any) -> bool:
    ids = to_python(value) if key in TOKEN_FIELDS else None
    return isinstance(ids, list) and all(isinstance(item, int) for item in ids)
