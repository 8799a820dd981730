"""From a task and its data to checked clips, split three ways."""

import hashlib
import itertools
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, TypeVar

from framecast import splitting
from framecast._common.errors import InputError
from framecast._common.progress import progress_bar
from framecast.clips import Clips
from framecast.example import Example
from framecast.identity import Contents, Identities
from framecast.problems import Problems
from framecast.readers.finding import Data, name_of, read_examples
from framecast.readers.options import Options
from framecast.tasks.catalogue import TASKS
from framecast.tasks.task import Task, fitted

Item = TypeVar("Item")


@dataclass(frozen=True)
class Prepared:
    task: Task  # with its vocabulary
    clips: dict[str, Clips]
    facts: dict[str, Any]  # what a run keeps of the task
    digest: str

    def contents(self) -> str:
        """A hash of all that trains or validates. `digest` sees only samples of large media."""
        contents, digest = Contents(), hashlib.sha256()
        examples = [*self.clips["train"].examples, *self.clips["val"].examples]
        with progress_bar("Hashing", len(examples)) as advance:
            for example in examples:
                digest.update(contents.of([example.fields[c.field] for c in self.task.codecs]))
                advance(1)
        return digest.hexdigest()

    def changes(self) -> dict[str, dict[str, int]]:
        """For each kind of change, the examples of each split that it touches."""
        kinds = sum((clips.changes for clips in self.clips.values()), Counter[str]())
        return {kind: {name: c.changes[kind] for name, c in self.clips.items()} for kind in kinds}


def prepared(task: Task, data: Data, options: Options, seed: int) -> Prepared:
    identities, is_built_in = Identities(), _is_built_in(task)
    items = splitting.named(task, read_examples(task, data, options), identities)
    splits, record = splitting.for_training(task, items, seed)
    examples = {name: [item.example for item in part] for name, part in splits.items()}
    _check_answers_differ(task, examples["train"], name_of(data))
    task, clips, problems = fitted(task, examples["train"]), {}, Problems()
    for name, part in examples.items():
        with problems.at():
            clips[name] = Clips(task, part, identities)
    problems.raise_any()
    truths = map(clips["train"].truth, range(len(clips["train"])))
    facts = {
        "is_built_in": is_built_in,
        "data": name_of(data),
        "examples": {name: len(part) for name, part in examples.items()},
        "codecs": [asdict(codec) for codec in task.codecs],
        "columns": dict(options.columns),
        "group_by": options.group_by,
        "splits_speakers": options.splits_speakers,
        "baseline": task.baseline.learn(examples["train"], truths),
        "split": record,
    }
    contents = [
        part
        for name in ("train", "val")
        for item in splits[name]
        for part in (name.encode(), item.key, identities.of(item.example.fields[task.answer.field]))
    ]
    return Prepared(task, clips, facts, hashlib.sha256(b"".join(contents)).hexdigest())


def spread(items: Sequence[Item], count: int) -> list[Item]:
    """One from each of `count` even stretches. A fixed stride could meet one label alone."""
    if count >= len(items):
        return list(items)
    rng, edges = random.Random(0), (i * len(items) // count for i in range(count + 1))
    return [items[a + int(rng.random() * (b - a))] for a, b in itertools.pairwise(edges)]


def _check_answers_differ(task: Task, examples: Sequence[Example], name: str) -> None:
    answers = {tuple(task.answer.classes(e.fields[task.answer.field])) for e in examples}
    if len(answers) == 1 and (only := answers.pop()):
        raise InputError(
            f"Every training example in {name} has the label {', '.join(only)!r}. Give a folder "
            "that holds one for each class, or the path of the table that holds the labels."
        )


def _is_built_in(task: Task) -> bool:
    usual = TASKS.get(task.name)
    kinds = [
        [type(part) for part in (*t.codecs, t.metrics, t.baseline)] for t in (task, usual or task)
    ]
    return usual is not None and kinds[0] == kinds[1]
