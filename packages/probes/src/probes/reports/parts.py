"""What a page is made of."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Picture:
    name: str  # of its file, and its alternative text
    svg: bytes
    inches: float  # wide


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]
    labels: int = 1  # leading columns of text; the rest are numbers


@dataclass(frozen=True)
class Section:
    title: str
    text: str = ""
    pictures: list[Picture] = field(default_factory=list)
    table: Table | None = None
    folded: bool = False
