"""Running an audit: each model in turn, over each data set, a batch at a time."""

import gc
import itertools
import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from memguard._common.errors import InputError
from memguard._common.output import OutputFolder
from memguard._common.progress import progress_bar
from memguard.attacks.canaries import Exposure
from memguard.auditing.attribution import Passes
from memguard.auditing.dataset import Dataset, HeldOut, chosen
from memguard.auditing.journal import Journal, Memory
from memguard.auditing.models import Candidate, LocalModel, Subject, opened
from memguard.auditing.report import Report
from memguard.auditing.results import conclude
from memguard.auditing.scanning import Scanner
from memguard.auditing.settings import RESULTS, Settings
from memguard.canaries import code_count
from memguard.data.corpus import Corpus, data_hash
from memguard.distributed import Ranks
from memguard.pii.detectors import printable
from memguard.provenance import package_versions
from memguard.reports.audit_files import save_report
from memguard.reports.stored_report import StoredRows
from memguard.resuming import record_inputs

# These change the verdict or the labels, but no row that a resumed audit would reuse.
_FREE_TO_CHANGE = ("policy", "show_ids", "canaries")


class Audit:
    """Making one reads and checks every record, so that no model loads in vain."""

    def __init__(
        self, corpus: Corpus, settings: Settings, ranks: Ranks, held_out: Corpus | None = None
    ) -> None:
        settings.check_limits(has_held_out=held_out is not None)
        if corpus.tokenizer is None and (settings.show_text or settings.canaries):
            raise InputError("Showing text and ranking canaries need a tokenizer (--tokenizer).")
        self._corpus, self._settings, self._ranks = corpus, settings, ranks
        # The data is hashed between two readings that must agree, so the hash is of what is tested.
        self._data = _describe_data(corpus)
        self._dataset = Dataset(corpus, settings, _canary_identities(corpus, settings))
        self._held_out = HeldOut(held_out, self._dataset) if held_out else None
        self._inputs = [one.source.rereadable for one in (corpus, held_out) if one]
        self._about = self._describe()
        self._training, self._unseen = Passes(), Passes()
        self._canaries: list[Exposure] | None = None
        self._journals: list[Journal | Memory] = []
        self._work: Path | None = None
        self._context = 0

    def run(
        self, model: Candidate, out: Path | None, *, overwrite: bool, base: Candidate | None = None
    ) -> Report:
        """One model is in memory at a time."""
        folder = out and OutputFolder(
            out, "audit", RESULTS, inputs=self._inputs, overwrite=overwrite
        )
        if folder:
            self._ranks.on_main(folder.check)
        with ExitStack() as stack:

            def claim() -> None:
                if folder:
                    self._work = stack.enter_context(folder).start()

            self._audit_model(model, claim)
            if base:
                gc.collect()
                self._audit_base(base)
            report = self._ranks.on_main(self._conclude)
            self._ranks.on_main(stack.close)  # no rank reads the rows before they are in place
        return replace(report, rows=StoredRows(folder.path)) if folder else report

    def _audit_model(self, model: Candidate, claim: Callable[[], None]) -> None:
        with opened(model, self._corpus.tokenizer, self._settings) as subject:
            self._introduce(subject, "model")
            self._context = subject.context
            self._ranks.on_main(claim)
            self._training.model, self._unseen.model = self._probe_sets(subject, "model")
            if self._settings.canaries and isinstance(subject, LocalModel):
                self._canaries = subject.exposures(self._corpus)

    def _audit_base(self, base: Candidate) -> None:
        with opened(base, self._corpus.tokenizer, self._settings, is_base=True) as subject:
            self._introduce(subject, "base")
            self._training.base, self._unseen.base = self._probe_sets(subject, "base")

    def _introduce(self, subject: Subject, role: str) -> None:
        subject.check(self._corpus)
        if self._held_out:
            subject.check(self._held_out.corpus)
        self._about[role] = subject.about

    def _describe(self) -> dict[str, Any]:
        settings, dataset, held_out = self._settings, self._dataset, self._held_out
        matched = [*dataset.finder.numbers, *dataset.finder.allowed] if dataset.finder else []
        canaries = settings.canaries and {
            "bits": math.log2(code_count(settings.canaries)),
            "rivals": min(settings.canaries.rivals, code_count(settings.canaries) - 1),
        }
        shown = {"secrets": printable(settings.secrets, matched), "canaries": canaries}
        groups = {"groups": len(dataset.group_numbers)} if settings.group_by else {}
        return {
            "model": None,
            "base": None,
            "data": self._data
            | groups
            | {
                "canary_records": dataset.canary_records,
                "shared_prompts": len(dataset.shared_prompts),
            },
            "held_out": held_out
            and _describe_data(held_out.corpus)
            | {"overlap": held_out.overlap, "near_duplicates": held_out.near_duplicates},
            "settings": asdict(settings) | asdict(self._corpus.options) | shown,
            "seed": settings.seed,
            "versions": package_versions(),
        }

    def _record_inputs(self, subject: Subject, role: str) -> None:
        if self._work is None:
            return
        # What a template file renders and what patterns match is in the records' digest.
        ignored = {*_FREE_TO_CHANGE, "template", "secrets", "public"}
        ignored |= {"supervise", "ignore", "finetuned"}
        settings = {k: value for k, value in self._about["settings"].items() if k not in ignored}
        contents = {
            "the model" if role == "model" else "the base model": subject.identity,
            "the records (or their template, tokenizer or secrets)": self._dataset.digest(),
            "the held-out records": self._held_out.digest() if self._held_out else b"",
        }
        record_inputs(
            self._work,
            settings | {"dtype": subject.about.get("dtype")},
            contents,
            name=f"{role}-scan-inputs",
        )

    def _probe_sets(self, subject: Subject, role: str) -> tuple[Journal | Memory, Journal | Memory]:
        self._ranks.on_main(partial(self._record_inputs, subject, role))
        label = "Auditing" if role == "model" else "Base model"
        scanner = Scanner(
            subject=subject,
            dataset=self._dataset,
            settings=self._settings,
            # The base model gets the same probes, unless its context is shorter.
            context=min(self._context, subject.context),
            is_base=role == "base",
            is_training=True,
        )
        training = self._probe(scanner, self._dataset, f"{role}-scans", label)
        if self._held_out is None:
            return training, Memory()
        unseen = replace(scanner, is_training=False)
        return training, self._probe(
            unseen, self._held_out, f"{role}-held-out", f"{label}, held out"
        )

    def _probe(
        self, scanner: Scanner, records: Dataset | HeldOut, name: str, label: str
    ) -> Journal | Memory:
        """Batches are the same for any number of ranks, so rounding is too."""
        ranks, size = self._ranks, self._settings.batch_size

        def open_journal() -> int:
            if self._work:
                self._journals[-1] = Journal(self._work / name)
            return self._journals[-1].batches

        self._journals.append(Memory())
        done, journal = ranks.on_main(open_journal), self._journals[-1]
        examples = chosen(records.corpus, records.audited)
        batches = itertools.islice(
            iter(lambda: [*itertools.islice(examples, size)], []), done, None
        )
        total = int(records.audited.sum())
        with progress_bar(label, total, done=done * size, shown=ranks.is_main) as advance:
            while turn := list(itertools.islice(batches, ranks.count)):
                began = time.perf_counter()
                mine = turn[ranks.index] if ranks.index < len(turn) else []
                results = ranks.each(partial(scanner, mine))[: len(turn)]
                seconds = (time.perf_counter() - began) / len(turn)
                for scans in results:
                    ranks.on_main(partial(journal.append, scans, seconds))
                    advance(len(scans))
        return journal

    def _conclude(self) -> Report:
        seconds = sum(journal.seconds for journal in self._journals)
        report = conclude(
            self._training,
            self._unseen,
            self._canaries,
            dataset=self._dataset,
            held_out=self._held_out,
            settings=self._settings,
            about=self._about | {"run": {"seconds": seconds, "processes": self._ranks.count}},
        )
        if self._work is None:
            return replace(report, rows=list(report.rows))
        save_report(report, self._work)
        return replace(report, rows=())


def _describe_data(corpus: Corpus) -> dict[str, Any]:
    records = corpus.survey.records
    return {
        "name": corpus.source.name,
        "sha256": data_hash(corpus.source),
        "records": records,
        "layouts": sorted(corpus.layouts),
        "fields": sorted(corpus.fields),
        "templates": sorted(corpus.templates),
    }


def _canary_identities(corpus: Corpus, settings: Settings) -> set[bytes]:
    if (canaries := settings.canaries) is None:
        return set()
    records = list(map(canaries.filled, canaries.repeats))
    planted = Corpus(records, corpus.tokenizer, replace(corpus.options, max_records=None))
    try:
        return {example.identity() for example in planted.read()}
    except InputError as error:
        raise InputError(f"The canaries were planted in data of another layout: {error}") from None
