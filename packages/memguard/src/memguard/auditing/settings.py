"""What an audit measures."""

from dataclasses import dataclass

from memguard.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Settings:
    start: int | None
    verbatim_only: bool
    show_text: bool
    seed: int
    batch_size: int

    def __post_init__(self) -> None:
        if self.start is not None and self.start < 0:
            raise InputError("start must be 0 or more.")
        if self.batch_size < 1:
            raise InputError("batch_size must be 1 or more.")

    @property
    def batch_tokens(self) -> int:
        return 128 * self.batch_size
