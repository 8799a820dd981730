"""Auditing a model that is still on disk or behind a server, alone or under a launcher."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from memguard._common.errors import InputError
from memguard._common.output import OutputFolder
from memguard.auditing.endpoint.address import Endpoint
from memguard.auditing.settings import RESULTS, Settings
from memguard.data.corpus import Corpus
from memguard.data.inspection import inspect
from memguard.data.options import DataOptions, for_data, for_held_out, resumed
from memguard.form import Form

if TYPE_CHECKING:
    from memguard.auditing.report import Report


@dataclass(frozen=True, kw_only=True)
class StoredModel:
    name: str
    tokenizer: str | None
    base: str | None
    dtype: str
    device: str
    form: Form
    endpoint: Endpoint | None

    def __post_init__(self) -> None:
        if self.endpoint and (self.form.merge or self.form.adapter_base or self.form.quantize):
            raise InputError(
                "--endpoint audits the model as the server holds it. "
                "Leave out --quantize, --merge and --adapter-base."
            )


def audit_stored(
    model: StoredModel,
    data: str,
    held_out: str | None,
    options: DataOptions,
    settings: Settings,
    *,
    out: Path,
    overwrite: bool,
) -> "Report":
    # Most bad input shows before the seconds that torch takes to import.
    options = for_data(resumed(options, out, overwrite=overwrite), data)
    unseen = for_held_out(options, data, held_out)
    settings.check_limits(has_held_out=unseen is not None)
    inputs = (model.name, model.base, model.tokenizer, data, held_out)
    OutputFolder(out, "audit", RESULTS, inputs=inputs, overwrite=overwrite).check()
    layouts = {*inspect(data, options)["layouts"], *(inspect(*unseen)["layouts"] if unseen else ())}

    from memguard.auditing.job import Audit
    from memguard.auditing.models import Candidate, default_base
    from memguard.distributed import launched
    from memguard.model_loading import check_base, find_tokenizer, load_model, load_tokenizer

    needs_one = layouts != {"token-ids"} or settings.show_text or model.endpoint is not None
    tokenizer = (load_tokenizer if needs_one else find_tokenizer)(
        model.tokenizer or model.name,
        adapter_base=None if model.tokenizer else model.form.adapter_base,
    )
    if base := model.base:
        check_base(base, tokenizer)
    elif model.endpoint is None:
        base = default_base(model.name, tokenizer, model.form.adapter_base)
    with launched(model.device) as (ranks, device):
        if ranks.count > 1 and (model.endpoint or model.form.device_map):
            raise InputError("--endpoint and --device-map need one process. Run with no launcher.")

        def load(name: str, form: Form) -> Any:
            return load_model(name, dtype=model.dtype, device=device, form=form)

        # Quantised alike, so that the two differ by fine-tuning alone.
        base_form = replace(model.form, merge=False, adapter_base=None)
        return Audit(
            Corpus(data, tokenizer, options, known_fields=settings.known_fields),
            settings,
            ranks,
            Corpus(unseen[0], tokenizer, unseen[1]) if unseen else None,
        ).run(
            Candidate(lambda: model.endpoint or load(model.name, model.form), model.name),
            out,
            overwrite=overwrite,
            base=Candidate(partial(load, base, base_form), base) if base else None,
        )
