"""memguard audit and memguard inspect."""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

import memguard
from memguard.attacks.prompts import Extraction
from memguard.auditing.endpoint.address import Endpoint
from memguard.auditing.policy import Policy
from memguard.auditing.settings import Settings
from memguard.auditing.stored import StoredModel, audit_stored
from memguard.canaries import Canaries
from memguard.cli import audit_options as own
from memguard.cli import options as shared
from memguard.data.options import options_for
from memguard.form import Form
from memguard.pii.detectors import Secrets
from memguard.reports.terminal import audit_text, inspection_text


def audit(
    model: shared.Model,
    data: shared.Data,
    out: shared.Out,
    policy: own.PolicyFile = None,
    report_only: own.ReportOnly = False,
    max_verbatim: own.MaxVerbatim = None,
    max_near_verbatim: own.MaxNear = None,
    max_sampled: own.MaxSampled = None,
    max_beam: own.MaxBeam = None,
    max_ngram: own.MaxNgram = None,
    max_secrets: own.MaxSecrets = None,
    max_auc: own.MaxAuc = None,
    max_tpr: own.MaxTpr = None,
    max_exposure: own.MaxExposure = None,
    min_coverage: own.MinCoverage = None,
    sample: own.Sample = None,
    confidence: own.Confidence = None,
    base: own.Base = None,
    held_out: own.HeldOut = None,
    group_by: own.GroupBy = None,
    show_ids: own.ShowIds = False,
    secret_pattern: own.Patterns = None,
    secret_field: own.SecretField = None,
    names: own.Names = None,
    allow_secret: own.Allowed = None,
    temperature: own.Temperature = Extraction.temperature,
    top_k: own.TopK = Extraction.top_k,
    top_p: own.TopP = Extraction.top_p,
    tries: own.Tries = Extraction.tries,
    beams: own.Beams = Extraction.beams,
    prefix: own.Prefixes = None,
    canaries: own.CanaryFile = None,
    rivals: own.Rivals = Canaries.rivals,
    start: own.Start = None,
    verbatim_only: own.VerbatimOnly = False,
    text_field: shared.TextField = None,
    template: shared.Template = None,
    supervise: shared.Supervised = None,
    instruction: shared.Instruction = None,
    max_length: shared.MaxLength = None,
    max_records: shared.MaxRecords = None,
    text_unit: shared.Unit = None,
    split: shared.Split = "train",
    ignore: shared.Ignore = None,
    date: shared.Date = None,
    held_out_split: shared.HeldOutSplit = None,
    public: shared.Public = None,
    tokenizer: own.Tokenizer = None,
    dtype: own.Dtype = "auto",
    quantize: own.Quantized = None,
    merge: own.Merge = False,
    adapter_base: own.AdapterBase = None,
    device_map: own.Spread = None,
    max_memory: own.MaxMemory = None,
    endpoint: own.Url = None,
    allow_remote: own.AllowRemote = False,
    concurrency: own.Concurrency = Endpoint.concurrency,
    retries: own.Retries = Endpoint.retries,
    show_text: Annotated[
        bool, typer.Option("--show-text", help="Put record text in the report.")
    ] = False,
    device: shared.Device = "auto",
    batch_size: Annotated[int, typer.Option(help="Records a batch.")] = 64,
    seed: shared.Seed = 0,
    overwrite: shared.Overwrite = False,
) -> None:
    """Judge the model by what it gives back of DATA. Run it again to resume."""
    limits = {
        "max_verbatim": max_verbatim,
        "max_near_verbatim": max_near_verbatim,
        "max_sampled": max_sampled,
        "max_beam": max_beam,
        "max_ngram": max_ngram,
        "max_secrets": max_secrets,
        "max_auc": max_auc,
        "max_tpr": max_tpr,
        "max_exposure": max_exposure,
        "min_coverage": min_coverage,
        "confidence": confidence,
    }
    options = options_for(
        model,
        text_field=text_field,
        template=shared.unescaped(template),
        supervise=supervise,
        instruction=instruction,
        max_length=max_length,
        max_records=max_records,
        text_unit=text_unit,
        split=split,
        ignore=ignore,
        date=date,
        held_out_split=held_out_split,
        public=public or None,
    )
    settings = Settings(
        start=start,
        verbatim_only=verbatim_only,
        show_text=show_text,
        show_ids=show_ids,
        seed=seed,
        batch_size=batch_size,
        sample=sample,
        group_by=group_by,
        extraction=Extraction(
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            tries=tries,
            beams=beams,
            prefixes=tuple(prefix or ()),
        ),
        secrets=Secrets(
            patterns=tuple(secret_pattern or ()),
            field=secret_field,
            names=names,
            allowed=tuple(allow_secret or ()),
        ),
        canaries=Canaries.from_file(canaries, rivals=rivals) if canaries else None,
        policy=_policy(policy, limits),
    )
    stored = StoredModel(
        name=model,
        tokenizer=tokenizer,
        base=base,
        dtype=dtype,
        device=device,
        form=Form(
            quantize=quantize,
            merge=merge,
            adapter_base=adapter_base,
            device_map=device_map,
            max_memory=own.memory_limits(max_memory),
        ),
        endpoint=None
        if endpoint is None
        else Endpoint(
            endpoint, model, concurrency=concurrency, retries=retries, allow_remote=allow_remote
        ),
    )
    report = audit_stored(stored, data, held_out, options, settings, out=out, overwrite=overwrite)
    if is_main_process():
        print(f"{audit_text(report)}\n\nReport: {out / 'report.html'}")
        # From one process only: a launcher kills the rest once any fails.
        raise typer.Exit(0 if report_only else report.gate.exit_code)


def _policy(file: Path | None, flags: dict[str, Any]) -> Policy:
    given = {name: value for name, value in flags.items() if value is not None}
    return replace(Policy.from_file(file) if file else Policy(), **given)


def inspect(
    data: shared.Data,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    text_field: shared.TextField = None,
    template: shared.Template = None,
    max_records: shared.MaxRecords = None,
    text_unit: shared.Unit = None,
    split: shared.Split = "train",
    ignore: shared.Ignore = None,
) -> None:
    """Check DATA and show what was understood, without loading a model."""
    options = options_for(
        None,
        text_field=text_field,
        template=shared.unescaped(template),
        max_records=max_records,
        text_unit=text_unit,
        split=split,
        ignore=ignore,
    )
    found = memguard.inspect(data, options)
    print(json.dumps(found, indent=1) if as_json else inspection_text(found))


def is_main_process() -> bool:
    return os.environ.get("WORLD_SIZE", "1") == "1" or os.environ.get("RANK", "0") == "0"
