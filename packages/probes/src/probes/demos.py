"""`demo`: three studies of a small model, on film reviews from a small grammar.

The grammar and its words were written for this project, and its trees are model-labelled.
"""

import random
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from probes._common.errors import check_at_least
from probes._common.files import PathLike, write_bytes
from probes._common.output import OutputFolder
from probes.corpus import Splits
from probes.features.activations import load_transformer
from probes.features.options import FeatureSettings
from probes.reports.publishing import publish_demo
from probes.results import Result
from probes.treebanks import ancestors, heads, structure

_WRITTEN = {"treebank", "ancestors/result.json", "structure", "heads", "index.html", "figures"}
SIZES = {"train": 400, "dev": 80, "test": 120}
_THINGS = "film plot script ending score cast dialogue story sequel pacing finale premise"
_PEOPLE = "director audience critic writer actor crowd editor composer viewer producer"
_PLACES = "festival city studio theatre premiere village"
_ADJECTIVES = {
    -2: "awful dreadful unbearable terrible",
    -1: "dull clumsy slow flat weak silly tedious",
    0: "new long second French recent",
    1: "good clever warm funny fresh charming moving",
    2: "brilliant wonderful superb magnificent",
}
_VERBS = {-2: "hate despise", -1: "dislike regret resent", 0: "watch discuss describe"}
_VERBS |= {1: "like enjoy admire", 2: "love adore"}


def demo(
    out: PathLike,
    *,
    model: PathLike = "distilbert/distilbert-base-uncased",
    seed: int = 0,
    device: str = "auto",
    overwrite: bool = False,
) -> list[Result]:
    """Run `ancestors`, `structure` and `heads` on a small generated treebank.

    Args:
        out: The folder for the treebank, each study's results, and a page of all three.
        model: A Hugging Face name or folder.
        seed: Decides the treebank, and every other random choice.
        device: `auto` takes a GPU if there is one.
        overwrite: Move earlier results in `out` aside.

    Returns:
        The three results, in that order.

    Raises:
        InputError: The model cannot be loaded, or `out` cannot be used.
    """
    check_at_least(0, seed=seed)
    with OutputFolder(out, "demo", _WRITTEN, inputs=[model], overwrite=overwrite) as folder:
        # First, so that a wrong name moves no earlier results aside.
        load_transformer(model, "demo", FeatureSettings(device=device))
        home, cache = folder.path, folder.start() / "cache"
        write_treebank(home / "treebank", seed)
        sst, ud = (
            Splits(*(home / "treebank" / f"{split}.{suffix}" for split in SIZES))
            for suffix in ("txt", "conllu")
        )
        on_sst = partial(ancestors, model, *sst, controls=["random-weights"], seeds=1, cache=cache)
        studies = {
            "ancestors": on_sst,
            "structure": partial(structure, model, *ud, ranks=(4, 32), cache=cache),
            "heads": partial(heads, model, ud.dev, ud.test, min_arcs=20),
        }
        results = [run(out=home / name, seed=seed, device=device) for name, run in studies.items()]
        publish_demo(results, home)
    return results


def write_treebank(folder: Path, seed: int, sizes: Mapping[str, int] = SIZES) -> None:
    """SPLIT.txt in SST's format and SPLIT.conllu, of the same sentences. None is repeated."""
    grammar, seen = _Grammar(seed), set[str]()
    for split, size in sizes.items():
        phrases: list[_Phrase] = []
        while len(phrases) < size:
            if (phrase := grammar.sentence()).brackets not in seen:
                seen.add(phrase.brackets)
                phrases.append(phrase)
        write_bytes(folder / f"{split}.txt", "".join(f"{p.brackets}\n" for p in phrases).encode())
        write_bytes(folder / f"{split}.conllu", "".join(map(_conllu, phrases)).encode())


@dataclass(frozen=True)
class _Phrase:
    mood: int  # from -2 to 2
    brackets: str
    words: tuple[tuple[str, str, int, str], ...]  # form, tag, the step to its head, relation
    head: int = 0

    def joined(
        self, other: "_Phrase", relation: str, side: str, mood: int | None = None
    ) -> "_Phrase":
        """With `other` as a dependent on that side. The stronger mood wins, unless one is given."""
        mood = max(self.mood, other.mood, key=abs) if mood is None else max(-2, min(2, mood))
        left, right = (other, self) if side == "left" else (self, other)
        heads = left.head, len(left.words) + right.head
        dependent, head = heads if side == "left" else heads[::-1]
        words = [*left.words, *right.words]
        words[dependent] = (*words[dependent][:2], head - dependent, relation)
        return _Phrase(mood, f"({mood + 2} {left.brackets} {right.brackets})", tuple(words), head)


def _word(form: str, tag: str, mood: int = 0) -> _Phrase:
    return _Phrase(mood, f"({mood + 2} {form})", ((form, tag, 0, "root"),))


class _Grammar(random.Random):
    def maybe(self, chance: float) -> bool:
        return self.random() < chance

    def moody(self, table: Mapping[int, str], tag: str, ending: str = "") -> _Phrase:
        mood = self.choice(list(table))
        form = self.choice(table[mood].split())
        link = "e" if ending and form.endswith(("ch", "ss")) else ""
        return _word(form + link + ending, tag, mood)

    def adjective(self) -> _Phrase:
        phrase = self.moody(_ADJECTIVES, "ADJ")
        if phrase.mood and self.maybe(0.3):
            adverb = _word(self.choice(["truly", "really", "utterly"]), "ADV")
            return phrase.joined(adverb, "advmod", "left", 2 * phrase.mood)
        return phrase

    def noun(self, nouns: str, *, is_plain: bool = False) -> _Phrase:
        phrase = _word(self.choice(nouns.split()), "NOUN")
        if not is_plain and self.maybe(0.3):
            phrase = phrase.joined(self.adjective(), "amod", "left")
        phrase = phrase.joined(_word(self.choice(["the", "the", "this"]), "DET"), "det", "left")
        if not is_plain and self.maybe(0.25):
            return phrase.joined(self.place("from"), "nmod", "right")
        if nouns is _PEOPLE and not is_plain and self.maybe(0.2):
            clause = self.moody(_VERBS, "VERB", "s")
            clause = clause.joined(self.noun(_THINGS, is_plain=True), "obj", "right")
            clause = clause.joined(_word("who", "PRON"), "nsubj", "left")
            return phrase.joined(clause, "acl:relcl", "right", phrase.mood)
        return phrase

    def place(self, preposition: str) -> _Phrase:
        return self.noun(_PLACES, is_plain=True).joined(_word(preposition, "ADP"), "case", "left")

    def clause(self) -> _Phrase:
        is_verb, is_negated = self.maybe(0.5), self.maybe(0.3)
        if is_verb:
            phrase = self.moody(_VERBS, "VERB", "" if is_negated else "s")
            phrase = phrase.joined(self.noun(_THINGS), "obj", "right", phrase.mood)
            if self.maybe(0.25):
                phrase = phrase.joined(self.place("at"), "obl", "right")
        else:
            phrase = self.adjective()
        if is_negated:
            reversed_mood = (phrase.mood < 0) - (phrase.mood > 0)
            phrase = phrase.joined(_word("not", "PART", -1), "advmod", "left", reversed_mood)
        if is_negated or not is_verb:
            form, relation = ("does", "aux") if is_verb else (self.choice(["is", "was"]), "cop")
            phrase = phrase.joined(_word(form, "AUX"), relation, "left")
        subject = self.noun(_PEOPLE if is_verb else _THINGS)
        return phrase.joined(subject, "nsubj", "left", phrase.mood)

    def sentence(self) -> _Phrase:
        phrase = self.clause()
        if self.maybe(0.2):
            turn = self.clause().joined(_word("but", "CCONJ"), "cc", "left")
            turn = turn.joined(_word(",", "PUNCT"), "punct", "left")
            phrase = phrase.joined(turn, "conj", "right", turn.mood)
        elif self.maybe(0.2):
            aside = self.clause().joined(_word("although", "SCONJ"), "mark", "left")
            aside = aside.joined(_word(",", "PUNCT"), "punct", "right")
            phrase = phrase.joined(aside, "advcl", "left", phrase.mood)
        return phrase.joined(_word(".", "PUNCT"), "punct", "right")


def _conllu(phrase: _Phrase) -> str:
    lines = []
    for number, (form, tag, step, relation) in enumerate(phrase.words, 1):
        is_tight = number < len(phrase.words) and phrase.words[number][1] == "PUNCT"
        head, misc = number + step if step else 0, "SpaceAfter=No" if is_tight else "_"
        lines.append(f"{number}\t{form}\t_\t{tag}\t_\t_\t{head}\t{relation}\t_\t{misc}\n")
    return "".join(lines) + "\n"
