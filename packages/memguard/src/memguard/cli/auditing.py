"""memguard audit and memguard inspect."""

import json
import os
from typing import Annotated

import typer

import memguard
from memguard.auditing.settings import Settings
from memguard.auditing.stored import StoredModel, audit_stored
from memguard.cli import options as shared
from memguard.data.saved_options import options_for
from memguard.reports.terminal import audit_text, inspection_text


def audit(
    model: shared.Model,
    data: shared.Data,
    out: shared.Out,
    text_field: shared.TextField = None,
    template: shared.Template = None,
    supervise: shared.Supervised = None,
    instruction: shared.Instruction = None,
    max_length: shared.MaxLength = None,
    max_records: shared.MaxRecords = None,
    text_unit: shared.Unit = None,
    split: shared.Split = "train",
    start: Annotated[
        int | None, typer.Option(metavar="N", help="Run the plain probe alone, from token N.")
    ] = None,
    verbatim_only: Annotated[
        bool, typer.Option("--verbatim-only", help="Skip the n-gram scores, for speed.")
    ] = False,
    show_text: Annotated[
        bool, typer.Option("--show-text", help="Put record text in the report.")
    ] = False,
    tokenizer: Annotated[
        str | None, typer.Option(help="A tokenizer's name or folder, if MODEL has none.")
    ] = None,
    dtype: Annotated[str, typer.Option(help="auto, float32, bfloat16 or float16.")] = "auto",
    device: shared.Device = "auto",
    batch_size: Annotated[int, typer.Option(help="Records a batch.")] = 64,
    seed: shared.Seed = 0,
    overwrite: shared.Overwrite = False,
) -> None:
    """Find which records of DATA the model gives back. Run it again to resume."""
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
    )
    settings = Settings(
        start=start,
        verbatim_only=verbatim_only,
        show_text=show_text,
        seed=seed,
        batch_size=batch_size,
    )
    stored = StoredModel(model, tokenizer, dtype, device)
    report = audit_stored(stored, data, options, settings, out=out, overwrite=overwrite)
    if is_main_process():
        print(f"{audit_text(report)}\n\nReport: {out / 'report.html'}")


def inspect(
    data: shared.Data,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    text_field: shared.TextField = None,
    template: shared.Template = None,
    max_records: shared.MaxRecords = None,
    text_unit: shared.Unit = None,
    split: shared.Split = "train",
) -> None:
    """Check DATA and show what was understood, without loading a model."""
    options = options_for(
        None,
        text_field=text_field,
        template=shared.unescaped(template),
        max_records=max_records,
        text_unit=text_unit,
        split=split,
    )
    found = memguard.inspect(data, options)
    print(json.dumps(found, indent=1) if as_json else inspection_text(found))


def is_main_process() -> bool:
    return os.environ.get("WORLD_SIZE", "1") == "1" or os.environ.get("RANK", "0") == "0"
