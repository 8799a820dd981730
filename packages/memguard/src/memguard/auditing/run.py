"""Running an audit."""

import itertools
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from memguard.auditing.excerpts import excerpt
from memguard.auditing.journal import Journal, Memory
from memguard.auditing.report import Report, summarise
from memguard.auditing.rows import Row, make_row
from memguard.auditing.settings import Settings
from memguard.auditing.sharing import TaggedRows
from memguard.data.corpus import Corpus
from memguard.data.options import DataOptions
from memguard.data.sources import Records
from memguard.errors import InputError
from memguard.example import Example
from memguard.method.language_model import LanguageModel, evaluating, unwrapped
from memguard.method.measuring import Depth, measure
from memguard.method.probes import MIN_TARGET_TOKENS, has_target, plan_probes
from memguard.output_folder import check_folder, claimed
from memguard.progress import progress_bar
from memguard.provenance import describe_model, model_digest, package_versions
from memguard.ranks import Ranks
from memguard.reports.audit_files import RESULTS, StoredRows, save_report
from memguard.resuming import record_inputs

Batch = list[tuple[int, Example]]


def audit(
    model: Any,
    tokenizer: Any,
    records: Records,
    *,
    options: DataOptions | None = None,
    start: int | None = None,
    verbatim_only: bool = False,
    show_text: bool = False,
    seed: int = 0,
    batch_size: int = 64,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    distributed: bool = False,
) -> Report:
    """Find which records a causal language model gives back.

    Args:
        model: A model of transformers or PEFT. Its mode and random state are left as they were.
        tokenizer: The one it was trained with. None will do for records that are token ids.
        records: A path, a `datasets` data set, or a list of texts, dicts, chats or id lists.
        options: How training turned the records into text.
        start: Run the plain probe alone, from this token of each record.
        verbatim_only: Skip decoding and the n-gram scores, which is several times faster.
        show_text: Put record text in the report.
        seed: Draws where each record's plain probe starts.
        batch_size: Records a batch. Memory grows with it.
        out: A folder for report.json and report.html. An interrupted audit resumes from it.
        overwrite: Use `out` although it is not empty. An earlier report moves aside.
        distributed: Share the records among the running process group. Every rank must call.

    Raises:
        InputError: Something is wrong with the model, the records or the folder.
    """
    settings = Settings(
        start=start,
        verbatim_only=verbatim_only,
        show_text=show_text,
        seed=seed,
        batch_size=batch_size,
    )
    if isinstance(model, str | os.PathLike):
        raise InputError("audit takes a loaded model. Load it with memguard.load_model.")
    corpus = Corpus(records, tokenizer, options or DataOptions())
    job = Audit(corpus, settings, Ranks.current() if distributed else Ranks())
    return job.run(lambda: model, None if out is None else Path(out), overwrite=overwrite)


class Audit:
    def __init__(self, corpus: Corpus, settings: Settings, ranks: Ranks) -> None:
        self._corpus, self._settings, self._ranks = corpus, settings, ranks

    def run(
        self, load: Callable[[], Any], out: Path | None, *, overwrite: bool, name: str | None = None
    ) -> Report:
        """The model is loaded only once the folder and every record have been checked."""
        ranks = self._ranks
        if out is not None:
            ranks.on_main(partial(check_folder, out, overwrite=overwrite))
        self._check_records()
        model = unwrapped(load())
        with ExitStack() as stack:
            reader = stack.enter_context(evaluating(model))
            survey = self._corpus.survey
            reader.check_id(survey.largest_id, survey.largest_id_source)
            about = self._about(model, name)
            store: Journal | Memory = Memory()

            def begin() -> int:
                nonlocal store
                if out is not None:
                    work = stack.enter_context(claimed(out, RESULTS, overwrite=overwrite))
                    store = self._open_journal(work, model, about)
                return store.batches

            self._probe(reader, ranks.on_main(begin), lambda *batch: store.append(*batch))
            return ranks.on_main(lambda: self._conclude(store, about, out))

    def _check_records(self) -> None:
        corpus, settings = self._corpus, self._settings
        if settings.show_text and corpus.tokenizer is None:
            raise InputError("Showing text needs a tokenizer. Name one with --tokenizer.")
        total = corpus.survey.records
        if not any(has_target(example, settings.start) for example in corpus):
            where = (
                "" if settings.start is None else f" after --start {settings.start} and a prompt"
            )
            raise InputError(
                f"{corpus.source.name}: nothing to probe: none of the {total:,} records has "
                f"{MIN_TARGET_TOKENS} supervised tokens in a row{where}. "
                "Check with `memguard inspect` that the right field is read."
            )

    def _about(self, model: Any, name: str | None) -> dict[str, Any]:
        corpus = self._corpus
        return {
            "model": describe_model(model) | ({"name": name} if name else {}),
            "data": {
                "name": corpus.source.name,
                "layouts": sorted(corpus.layouts),
                "fields": sorted(corpus.fields),
                "templates": sorted(corpus.templates),
            },
            "settings": asdict(self._settings) | asdict(corpus.options),
            "seed": self._settings.seed,
            "versions": package_versions(),
        }

    def _open_journal(self, work: Path, model: Any, about: dict[str, Any]) -> Journal:
        # A template file may move; what it renders is in the records' digest.
        settings = {name: value for name, value in about["settings"].items() if name != "template"}
        record_inputs(
            work,
            settings
            | {"dtype": about["model"]["dtype"], "memguard": about["versions"]["memguard"]},
            {
                "the model": model_digest(model),
                "the records (or their template or tokenizer)": self._corpus.survey.digest,
            },
        )
        return Journal(work / "journal")

    def _probe(
        self, model: LanguageModel, done: int, keep: Callable[[list[Row], float], None]
    ) -> None:
        """Batches are the same for any number of ranks, so rounding is too."""
        ranks, size, total = self._ranks, self._settings.batch_size, self._corpus.survey.records
        batches = itertools.islice(self._batches(), done, None)
        with progress_bar("Auditing", total, done=done * size, shown=ranks.is_main) as advance:
            while turn := list(itertools.islice(batches, ranks.count)):
                began = time.perf_counter()
                mine = turn[ranks.index] if ranks.index < len(turn) else []
                results = ranks.each(partial(self._rows, model, mine))[: len(turn)]
                seconds = (time.perf_counter() - began) / len(turn)
                for rows in results:
                    ranks.on_main(partial(keep, rows, seconds))
                    advance(len(rows))

    def _batches(self) -> Iterator[Batch]:
        examples = enumerate(self._corpus)
        while batch := list(itertools.islice(examples, self._settings.batch_size)):
            yield batch

    def _rows(self, model: LanguageModel, batch: Batch) -> list[Row]:
        settings, tokenizer = self._settings, self._corpus.tokenizer
        plans = [
            plan_probes(
                example,
                seed=f"{settings.seed}:{index}",
                context=model.context,
                start=settings.start,
            )
            for index, example in batch
        ]
        depth: Depth = "full" if settings.show_text else "ngram"
        if settings.verbatim_only:
            depth = "verbatim"
        return [
            make_row(
                measured,
                context=model.context,
                text=excerpt(measured, tokenizer) if settings.show_text else None,
            )
            for measured in measure(model, plans, depth=depth, batch_tokens=settings.batch_tokens)
        ]

    def _conclude(self, store: Journal | Memory, about: dict[str, Any], out: Path | None) -> Report:
        notes = list(self._corpus.source.notes)
        if about["model"]["dtype"] in ("bfloat16", "float16"):
            notes.append(
                f"In {about['model']['dtype']}, a near-tie between two tokens can fall either "
                "way with the batch. Use float32 for verdicts that do not depend on it."
            )
        about = about | {"run": {"seconds": store.seconds, "processes": self._ranks.count}}
        rows = TaggedRows(store, self._corpus)
        report = summarise(rows, about, notes)
        if out is None:
            return replace(report, rows=list(rows))
        save_report(report, out)
        return replace(report, rows=StoredRows(out))
