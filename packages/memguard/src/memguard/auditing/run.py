"""Auditing from Python."""

import os
from functools import partial
from pathlib import Path
from typing import Any

from memguard._common.errors import InputError
from memguard.attacks.language_model import unwrapped
from memguard.attacks.prompts import Extraction
from memguard.auditing.endpoint.address import Endpoint
from memguard.auditing.job import Audit
from memguard.auditing.models import Candidate, default_base
from memguard.auditing.policy import Policy
from memguard.auditing.report import Report
from memguard.auditing.settings import Settings
from memguard.canaries import Canaries
from memguard.data.corpus import Corpus
from memguard.data.options import DataOptions, for_held_out, options_for, resumed
from memguard.data.sources import Records
from memguard.distributed import Ranks
from memguard.model_loading import has_switchable_adapter, is_fine_tuned, load_model, loaded_from
from memguard.pii.detectors import Secrets


def audit(
    model: Any,
    tokenizer: Any,
    records: Records,
    *,
    options: DataOptions | None = None,
    policy: Policy | None = None,
    base: Any = None,
    held_out: Records | None = None,
    secrets: Secrets | None = None,
    extraction: Extraction | None = None,
    canaries: Canaries | None = None,
    group_by: str | None = None,
    sample: int | None = None,
    start: int | None = None,
    verbatim_only: bool = False,
    show_text: bool = False,
    show_ids: bool = False,
    seed: int = 0,
    batch_size: int = 64,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    distributed: bool = False,
) -> Report:
    """Judge a causal language model by the records and secrets that it gives back.

    Args:
        model: A model of transformers or PEFT, or an `Endpoint`. A model's mode and random state
            are left as they were.
        tokenizer: The one it was trained with. None will do for records that are token ids.
        records: A path, a `datasets` data set, or a list of texts, dicts, chats or id lists.
        options: How training turned the records into text. By default, what `finetune` saved
            with the model.
        policy: Limits to judge by, beside the default ones. The verdict is the report's `gate`.
        base: The model before fine-tuning. What it gives back is not blamed on `model`. By
            default an adapter's base, or what `finetune` started from.
        held_out: Records like the others that the model never saw.
        secrets: What to probe as a secret, beside the built-in kinds.
        extraction: The sampling scheme, beam width and prompt lengths to try.
        canaries: Those that `plant_canaries` put in the training data.
        group_by: The field that says whose record it is.
        sample: Audit this many records, drawn by `seed`, and any other that holds a secret.
        start: Run the plain probe alone, from this token of each record.
        verbatim_only: Skip decoding and the n-gram scores, which is several times faster.
        show_text: Put record text in the report.
        show_ids: Put the values of `group_by` in the report.
        seed: Draws the sample, and where each record's plain probe starts.
        batch_size: Records a batch. Memory grows with it.
        out: A folder for the report. An interrupted audit resumes from it.
        overwrite: Use `out` although it is not empty. An earlier report moves aside.
        distributed: Share the records among the running process group. Every rank must call.

    Raises:
        InputError: Something is wrong with a model, the records or the folder.
        UnfinishedError: The endpoint stopped answering.
    """
    settings = Settings(
        start=start,
        verbatim_only=verbatim_only,
        show_text=show_text,
        show_ids=show_ids,
        seed=seed,
        batch_size=batch_size,
        sample=sample,
        group_by=group_by,
        extraction=extraction or Extraction(),
        secrets=secrets or Secrets(),
        canaries=canaries,
        policy=policy or Policy(),
    )
    if any(isinstance(given, str | os.PathLike) for given in (model, base)):
        raise InputError("audit takes a loaded model. Load it with memguard.load_model.")
    name = loaded_from(model)
    options = resumed(options or options_for(name), out, overwrite=overwrite)
    corpus = Corpus(records, tokenizer, options, known_fields=settings.known_fields)
    unseen = for_held_out(corpus.options, corpus.source.rereadable, held_out)
    job = Audit(
        corpus,
        settings,
        Ranks.current() if distributed else Ranks(),
        Corpus(unseen[0], tokenizer, unseen[1]) if unseen else None,
    )
    return job.run(
        Candidate(lambda: model, name),
        None if out is None else Path(out),
        overwrite=overwrite,
        base=_base_of(model, name, tokenizer)
        if base is None
        else Candidate(lambda: base, loaded_from(base)),
    )


def _base_of(model: Any, name: str | None, tokenizer: Any) -> Candidate | None:
    if isinstance(model, Endpoint):
        return None
    model = unwrapped(model)
    if has_switchable_adapter(model):
        is_original = not (model.name_or_path and is_fine_tuned(model.name_or_path))
        return Candidate(lambda: model, adapter_off=True) if is_original else None
    if name and (base := default_base(name, tokenizer)):
        dtype = str(model.dtype).removeprefix("torch.")
        return Candidate(partial(load_model, base, dtype=dtype, device=str(model.device)), base)
    return None
