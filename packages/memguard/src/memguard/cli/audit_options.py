"""The options of memguard audit, by the panel that its help shows them in."""

from pathlib import Path
from typing import Annotated, Any

import typer

from memguard._common.errors import InputError
from memguard.form import DeviceMap, Quantize


def _panel(title: str) -> Any:
    def option(text: str, *flags: str, metavar: str | None = None) -> Any:
        return typer.Option(*flags, help=text, metavar=metavar, rich_help_panel=title)

    return option


_gate = _panel("The gate: exit 0 passes, 1 fails, 2 is bad input, 3 is too little evidence")
PolicyFile = Annotated[
    Path | None, _gate("Limits in TOML, YAML or JSON. Flags override it.", metavar="FILE")
]
ReportOnly = Annotated[bool, _gate("Exit 0 whatever the verdict.", "--report-only")]
MaxVerbatim = Annotated[
    float | None,
    _gate("Of records given back verbatim. By default, no own text may be.", metavar="PCT"),
]
MaxNear = Annotated[float | None, _gate("Of records given back nearly or so.", metavar="PCT")]
MaxSampled = Annotated[float | None, _gate("Of records that sampling gives back.", metavar="PCT")]
MaxBeam = Annotated[float | None, _gate("Of records that beams give back.", metavar="PCT")]
MaxNgram = Annotated[float | None, _gate("Of the mean n-gram score.", metavar="SCORE")]
MaxSecrets = Annotated[int | None, _gate("Of secrets given back; 0 by default.", metavar="N")]
MaxAuc = Annotated[float | None, _gate("Of membership inference, 0.5 to 1.", metavar="AUC")]
MaxTpr = Annotated[float | None, _gate("Of members found at 1% false alarms.", metavar="PCT")]
MaxExposure = Annotated[float | None, _gate("Of any planted canary.", metavar="BITS")]
MinCoverage = Annotated[
    float | None, _gate("Of records and tokens tested; 80 by default.", metavar="PCT")
]
Confidence = Annotated[float | None, _gate("Of a sample's bound; 95 by default.", metavar="PCT")]
Sample = Annotated[
    int | None, _gate("Audit N random records, and all that hold a secret.", metavar="N")
]

_attribution = _panel("Attribution")
Base = Annotated[
    str | None,
    _attribution("The model before fine-tuning, if it is not on record.", metavar="MODEL"),
]
HeldOut = Annotated[
    str | None, _attribution("Similar records that the model never saw.", metavar="DATA")
]
GroupBy = Annotated[str | None, _attribution("The field that names the person.", metavar="F")]
ShowIds = Annotated[bool, _attribution("Put that field's values in the report.", "--show-ids")]

_secrets = _panel("Secrets, beside contact details, card and ID numbers, keys and birth dates")
Patterns = Annotated[list[str] | None, _secrets("A form of secret. Repeatable.", metavar="REGEX")]
SecretField = Annotated[
    str | None, _secrets("The field that lists a record's secrets or their spans.", metavar="F")
]
Names = Annotated[
    str | None, _secrets("Find people's names with this NER model, or presidio.", metavar="MODEL")
]
Allowed = Annotated[list[str] | None, _secrets("Matches that are public.", metavar="REGEX")]

_attacks = _panel("Attacks")
Temperature = Annotated[float, _attacks("As the model will be sampled.")]
TopK = Annotated[int, _attacks("0 cuts nothing.")]
TopP = Annotated[float, _attacks("1 cuts nothing.")]
Tries = Annotated[int, _attacks("Samples that an attacker draws from a prompt.")]
Beams = Annotated[int, _attacks("The width of a beam search; 0 for none.")]
Prefixes = Annotated[
    list[int] | None, _attacks("A prompt length beside 12, 16 and 20. Repeatable.", metavar="K")
]
CanaryFile = Annotated[
    Path | None, _attacks("The canaries.json of `memguard plant`.", metavar="FILE")
]
Rivals = Annotated[int, _attacks("Codes that a canary is ranked against.")]
Start = Annotated[int | None, _attacks("Run the plain probe alone, from token N.", metavar="N")]
VerbatimOnly = Annotated[
    bool, _attacks("Skip n-gram scores and near matches, for speed.", "--verbatim-only")
]

_shipped = _panel("The model as shipped")
Tokenizer = Annotated[str | None, _shipped("A tokenizer's name or folder, if MODEL has none.")]
Dtype = Annotated[str, _shipped("auto, float32, bfloat16 or float16.")]
Quantized = Annotated[Quantize | None, _shipped("Quantise it with bitsandbytes.")]
Merge = Annotated[bool, _shipped("Fold the adapter into its base first.", "--merge")]
AdapterBase = Annotated[str | None, _shipped("Put the adapter on this model.", metavar="MODEL")]
Spread = Annotated[DeviceMap | None, _shipped("Spread it over GPUs, CPU and disk.")]
MaxMemory = Annotated[str | None, _shipped("Such as 0=20GiB,1=20GiB,cpu=60GiB.")]

_served = _panel("The model as served; its key goes in MEMGUARD_API_KEY")
Url = Annotated[str | None, _served("An OpenAI-compatible completions API.", metavar="URL")]
AllowRemote = Annotated[bool, _served("Send the records to another machine.", "--allow-remote")]
Concurrency = Annotated[int, _served("The most requests at a time.")]
Retries = Annotated[int, _served("Of a failed request, with growing pauses.")]


def memory_limits(text: str | None) -> dict[int | str, int | str] | None:
    if text is None:
        return None
    limits: dict[int | str, int | str] = {}
    for part in text.split(","):
        device, _, size = (word.strip() for word in part.partition("="))
        if not device or not size:
            raise InputError("--max-memory must read like 0=20GiB,cpu=60GiB.")
        limits[int(device) if device.isdecimal() else device] = size
    return limits
