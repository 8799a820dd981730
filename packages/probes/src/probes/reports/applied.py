"""The page of `apply`: the rows with the highest and lowest scores, coloured token by token."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from probes import __version__
from probes._common.files import write_text
from probes._common.pages import render
from probes.reports.text_pages import reads
from probes.results import write_json
from probes.saved.storage import Settings
from probes.studies.applying import HIGHEST, Applied, Shown, Token

APPLY_FILES = ("predictions.csv", "index.html", "apply.json")


def applied_lines(found: Applied) -> Iterator[str]:
    counts = sorted(found.predicted.items(), key=lambda pair: -pair[1])
    listed = ", ".join(f"{name} {count:,}" for name, count in counts[:20] if count)
    yield f"Scored {found.rows:,} rows{f': {listed}' * bool(listed)}."
    if found.flagged is not None:
        yield f"The threshold for 1% false positives flags {found.flagged:,}."


def publish_applied(
    found: Applied, shown: Sequence[Shown], settings: Settings, data: Path, folder: Path
) -> None:
    values = np.array([t.value for row in shown for t in row.tokens if t.value is not None] or [0])
    middle = 0.0 if settings.classes else float(np.median(values))
    reach = max(float(np.percentile(abs(values - middle), 95)), 1e-9)

    def spans(tokens: Sequence[Token]) -> Iterator[tuple[str, str, str]]:
        """Text, colour and tooltip. Tokens that are not read are joined, and have neither."""
        for is_read, run in itertools.groupby(tokens, lambda token: token.value is not None):
            if not is_read:
                yield "".join(token.text for token in run), "", ""
                continue
            for text, value, share in run:
                force = ((value or 0) - middle) / reach * min(share, 2)
                colour = (
                    f"{'#e66100' if force > 0 else '#1a85ff'}{round(170 * min(abs(force), 1)):02x}"
                )
                yield text, colour, f"{value:+.2f}"

    up = f"towards {settings.positive or 'the predicted class'}" if settings.classes else "higher"
    page = render(
        "applied.html",
        summary=" ".join(applied_lines(found)),
        found=found,
        settings=settings,
        data=data,
        reads=reads(settings.pooling),
        legend=(up, "away from it" if settings.classes else "lower"),
        rows=[(row, list(spans(row.tokens))) for row in shown],
        cut=HIGHEST if len(shown) < found.rows else None,
        version=__version__,
    )
    write_text(folder / "index.html", page)
    about = {"data": str(data), "model": settings.model, "layer": settings.layer}
    write_json(folder / "apply.json", about | vars(found))
