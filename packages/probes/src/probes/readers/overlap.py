"""Sentences that two splits share. A score on them would reward memory."""

import dataclasses
import unicodedata
from collections.abc import Mapping

from probes._common.errors import InputError
from probes.corpus import Corpus, Sentence


def hold_out(corpora: Mapping[str, Corpus], *, keep: bool) -> tuple[dict[str, Corpus], list[str]]:
    """Each split without the sentences of an earlier one, or with them if `keep`, and notes."""
    earlier: dict[str, set[str]] = {}
    held_out, notes = {}, []
    for name, corpus in corpora.items():
        keys = [_identity(sentence) for sentence in corpus.sentences]
        homes = [next((split for split in earlier if key in earlier[split]), "") for key in keys]
        unseen = tuple(s for s, home in zip(corpus.sentences, homes, strict=True) if not home)
        holders = [split for split in earlier if earlier[split].issuperset(keys)]
        if holders or not (unseen or keep):
            where = " or ".join(f"{own} ({corpora[own].path})" for own in holders[:1] or earlier)
            raise InputError(
                f"All {len(keys):,} sentences of {name} ({corpus.path}) are also in {where}, "
                "so its scores would not be held out. Give separate splits."
            )
        notes += [
            f"{homes.count(split):,} of {len(keys):,} {name} sentences are also in {split} "
            f"(the first: {corpus.path.name}, line {corpus.sentences[homes.index(split)].line}). "
            + fate(keep=keep)
            for split in earlier
            if split in homes
        ]
        held_out[name] = dataclasses.replace(corpus, overlap=len(keys) - len(unseen))
        if not keep and len(unseen) < len(keys):
            held_out[name] = dataclasses.replace(held_out[name], sentences=unseen, whole=corpus)
        earlier[name] = set(keys)
    return held_out, notes


def fate(*, keep: bool) -> str:
    return "They are kept." if keep else "They are left out; --keep-overlap keeps them."


def _identity(sentence: Sentence) -> str:
    """Many tokenizers fold case and Unicode forms, and so give such sentences the same vectors."""
    return unicodedata.normalize("NFKC", " ".join(sentence.words)).casefold()
