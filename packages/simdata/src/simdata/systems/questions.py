"""Labels and questions for a scene, from its true state.

A question's words must say nothing of its answer. Colours, shapes, counts and directions are
uniform in the scenes. Yes-or-no questions come in pairs, with one of each answer.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from simdata.scene import PALETTE

Item = TypeVar("Item")
Question = tuple[str, str, str]  # its type, its text and its answer
COLOURS, SHAPES = tuple(PALETTE), ("circle", "square", "triangle")
# A direction is asked only where one component of the velocity is this many times the other.
_CLEAR_DIRECTION = 1.5


@dataclass(frozen=True)
class SceneObject:
    colour: str
    shape: str
    velocity: tuple[float, float]  # in the first frame, with y up
    hits_wall: bool
    hits_object: bool

    @property
    def direction(self) -> str:
        vx, vy = self.velocity
        if not (vx or vy):
            return "still"
        if abs(vx) > abs(vy):
            return "right" if vx > 0 else "left"
        return "up" if vy > 0 else "down"

    @property
    def has_clear_direction(self) -> bool:
        slow, fast = sorted(abs(part) for part in self.velocity)
        return fast > _CLEAR_DIRECTION * slow


_YES_OR_NO: Sequence[tuple[str, str, Callable[[SceneObject], bool]]] = (
    ("moving", "is the {} object moving at first?", lambda thing: thing.direction != "still"),
    ("bounce", "does the {} object hit a wall?", lambda thing: thing.hits_wall),
    ("collision", "does the {} object hit another?", lambda thing: thing.hits_object),
)


def describe_scene(objects: Sequence[SceneObject], rng: np.random.Generator) -> dict[str, Any]:
    labels = {thing.direction for thing in objects}
    labels |= {"bounce" for thing in objects if thing.hits_wall}
    labels |= {"collision" for thing in objects if thing.hits_object}
    return {
        "count": len(objects),
        "objects": [
            {"colour": thing.colour, "shape": thing.shape, "direction": thing.direction}
            for thing in objects
        ],
        "labels": sorted(labels),
        "questions": [
            {"type": kind, "question": question, "answer": answer}
            for kind, question, answer in _questions(objects, rng)
        ],
    }


def _questions(objects: Sequence[SceneObject], rng: np.random.Generator) -> Iterator[Question]:
    def one(items: Sequence[Item]) -> list[Item]:
        return [items[int(rng.integers(len(items)))]] if items else []

    def balanced(kind: str, text: str, yes: list[str], no: list[str]) -> list[Question]:
        asked = [(kind, text.format(word), "yes") for word in one(yes)]
        asked += [(kind, text.format(word), "no") for word in one(no)]
        return [asked[i] for i in rng.permutation(2)] if len(asked) == 2 else []

    by_colour = [a for a in objects if sum(a.colour == b.colour for b in objects) == 1]
    by_shape = [a for a in objects if sum(a.shape == b.shape for b in objects) == 1]
    yield "count", "how many objects are there?", str(len(objects))
    for thing in one(by_shape):
        yield "colour", f"what colour is the {thing.shape}?", thing.colour
    for thing in one(by_colour):
        yield "shape", f"what shape is the {thing.colour} object?", thing.shape
    for thing in one([thing for thing in by_colour if thing.has_clear_direction]):
        yield "direction", f"which way does the {thing.colour} object go at first?", thing.direction
    present = [f"{thing.colour} {thing.shape}" for thing in objects]
    absent = [f"{c} {s}" for c in COLOURS for s in SHAPES if f"{c} {s}" not in present]
    yield from balanced("exists", "is there a {}?", present, absent)
    for kind, text, holds in _YES_OR_NO:
        yes = [thing.colour for thing in by_colour if holds(thing)]
        no = [thing.colour for thing in by_colour if not holds(thing)]
        yield from balanced(kind, text, yes, no)
