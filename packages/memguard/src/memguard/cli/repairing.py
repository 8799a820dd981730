"""memguard repair."""

from pathlib import Path
from typing import Annotated, Any

import typer

import memguard
from memguard.attacks.prompts import Extraction
from memguard.cli import options as shared
from memguard.cli.options import panel
from memguard.repairing.api import BEAMS, LOOKALIKES

_what, _other = panel("What to take out, beside what the audit finds"), panel(None)
_verdict = panel("The verdict: exit 0 passes, 1 fails, 2 is bad input, 3 is too little evidence")
_loading = panel("Loading the model")


@shared.with_flags(f"{shared.READING} date held_out_split public", before="tokenizer")
def repair(
    context: typer.Context,
    model: shared.Model,
    data: shared.Data,
    out: shared.Out,
    base: Annotated[
        str | None, _other("The model before fine-tuning, if it is not on record.", metavar="MODEL")
    ] = None,
    forget: Annotated[
        list[str] | None,
        _what(
            "A record or a person: line:N, index:N, FILE:line:N, person:ID or @list.txt. "
            "Repeatable.",
            metavar="ENTRY",
        ),
    ] = None,
    group_by: Annotated[str | None, _what("The field that says whose record it is.")] = None,
    secret_pattern: shared.SecretPattern = None,
    secret_field: shared.SecretField = None,
    names: shared.Names = None,
    allow_secret: shared.AllowSecret = None,
    policy: Annotated[
        Path | None, _verdict("The audits' limits, in TOML, YAML or JSON.", metavar="FILE")
    ] = None,
    lookalikes: Annotated[int, _verdict("Made-up secrets to rank each one among.")] = LOOKALIKES,
    beams: Annotated[int, _verdict("The width of the audits' beam search.")] = BEAMS,
    temperature: Annotated[float, _verdict("The sampling temperature.")] = Extraction.temperature,
    top_k: Annotated[int, _verdict("Top-k sampling; 0 keeps every token.")] = Extraction.top_k,
    top_p: Annotated[float, _verdict("Top-p sampling; 1 keeps every token.")] = Extraction.top_p,
    tries: Annotated[int, _verdict("Samples that an attacker draws a prompt.")] = Extraction.tries,
    report_only: Annotated[
        bool, _verdict("Save to model/ and exit 0, whatever the verdict.", "--report-only")
    ] = False,
    held_out: shared.HeldOut = None,
    tokenizer: Annotated[
        str | None, _loading("A name or folder, if MODEL has no tokenizer.")
    ] = None,
    adapter_base: Annotated[str | None, _loading("The model to put the adapter on.")] = None,
    dtype: Annotated[
        str, _loading("For the audits, and under an adapter: auto, float32, bfloat16 or float16.")
    ] = "auto",
    show_text: Annotated[
        bool, _other("Put record text and secrets in the reports.", "--show-text")
    ] = False,
    device: shared.Device = "auto",
    batch_size: Annotated[int, _other("Records a batch in the audits.")] = 64,
    seed: shared.Seed = 0,
    overwrite: shared.Overwrite = False,
    **flags: Any,
) -> None:
    """Suppress what MODEL has memorised of DATA in a copy, and judge it. Run it again to resume."""
    from memguard.repairing.page import repair_text

    report = memguard.repair(
        model,
        data,
        out,
        base=base,
        forget=forget or (),
        group_by=group_by,
        held_out=held_out,
        options=shared.data_options(flags, model),
        secrets=memguard.Secrets(**shared.secret_settings(context.params)),
        policy=memguard.Policy.from_file(policy) if policy else None,
        extraction=Extraction(**shared.given(context.params, Extraction)),
        lookalikes=lookalikes,
        tokenizer=tokenizer,
        adapter_base=adapter_base,
        dtype=dtype,
        device=device,
        batch_size=batch_size,
        seed=seed,
        show_text=show_text,
        report_only=report_only,
        overwrite=overwrite,
    )
    print(f"{repair_text(report)}\n\nModel: {out / report.saved_in}\nReport: {out / 'repair.html'}")
    raise typer.Exit(0 if report_only else report.gate.exit_code)
