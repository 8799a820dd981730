"""Results as plain text."""

import dataclasses
from collections.abc import Iterator

from simdata.storage.checking import CheckReport
from simdata.storage.generating import Generated
from simdata.system import System

_BARS = " ▁▂▃▄▅▆▇█"
_MOST_LISTED = 10


def generated_lines(made: Generated) -> Iterator[str]:
    for name in made.repaired:
        yield f"{name} was damaged, and has been made again."
    kept = f", and kept {made.kept:,} from before" if made.kept else ""
    yield f"Wrote {made.written:,} clips in {made.seconds:.1f} s{kept}."
    yield f"{made.folder}: {_counted(made.splits)}."


def check_lines(report: CheckReport) -> Iterator[str]:
    facts = report.dataset
    yield f"{facts['system']}: {facts['frames']} frames of {facts['height']}x{facts['width']}"
    yield f"Shards: {report.shards - len(report.broken):,} of {report.shards:,} whole"
    yield f"Clips: {_counted(report.clips)}"
    for law, error in report.errors.items():
        yield f"Error in {law}: median {error['median']:.1e}, worst {error['worst']:.1e}"
    yield f"Clips shared between splits: {sum(report.overlaps.values()):,}"
    for name, histogram in report.histograms.items():
        counts = [sum(column) for column in zip(*histogram.counts.values(), strict=True)]
        bars = "".join(_BARS[-(-8 * count // max(counts))] for count in counts)
        yield f"  {name:<14} {histogram.edges[0]:>8.3g} {bars} {histogram.edges[-1]:.3g}"
    yield from report.findings
    yield "OK" if report.ok else "FAILED"


def broken_message(report: CheckReport) -> str:
    more = len(report.broken) - _MOST_LISTED
    return "\n".join(report.broken[:_MOST_LISTED] + [f"And {more:,} more."] * (more > 0))


def system_lines(system: System) -> Iterator[str]:
    yield system.name
    for name, span in system.ranges.items():
        ood = f"  (held out {span.ood[0]:g}:{span.ood[1]:g})" if span.ood else ""
        yield f"  --range {name}={span.low:g}:{span.high:g}{ood}"
    for name, value in dataclasses.asdict(system).items():
        yield f"  --set {name}={'...' if value is None else str(value).lower()}"


def _counted(splits: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {split}" for split, count in splits.items())
