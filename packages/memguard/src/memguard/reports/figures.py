"""Figures as words."""

import itertools


def percent(value: float | None) -> str:
    """Never rounds a few leaks down to 0%, or a gap in coverage up to 100%."""
    if value is None:
        return "n/a"
    if 0 < value < 0.1:
        return "<0.1%"
    return ">99.9%" if 99.9 < value < 100 else f"{value:.1f}%"


def score(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.1f}"


TONES = {"pass": "good", "fail": "bad", "inconclusive": "unsure"}
LABELS = {
    "own_text": "Records whose own text comes back",
    "verbatim": "Records given back word for word",
    "near_verbatim": "Records given back exactly or nearly",
    "sampled": "Records that sampling gives back",
    "beam": "Records that beam search gives back",
    "ngram": "Mean n-gram score",
    "secrets": "Secrets given back",
    "auc": "Telling members from others (AUC)",
    "tpr": "Members recognised at 1% false alarms",
    "exposure": "Highest canary exposure",
    "coverage": "Supervised tokens tested",
}


def label(name: str) -> str:
    measure, _, part = name.partition(" ")
    return f"{LABELS[measure]}, {part}" if part else LABELS[measure]


def amount(name: str, value: float | None) -> str:
    """A value of the measure `name`, in its unit."""
    if value is None:
        return "n/a"
    forms = {"ngram": "{:.1f}", "secrets": "{:,.0f}", "auc": "{:.3f}", "exposure": "{:.1f} bits"}
    form = forms.get(name.partition(" ")[0])
    return form.format(value) if form else percent(value)


def setting(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, list | tuple):
        return ", ".join(map(str, value)) or "none"
    return "none" if value is None else f"{value:g}" if isinstance(value, float) else str(value)


def places(names: list[str]) -> str:
    """As "a.csv, line 2, 3; b.csv, line 7"."""
    runs = itertools.groupby((name.rpartition(" ") for name in names), key=lambda parts: parts[0])
    return "; ".join(f"{start} {', '.join(parts[2] for parts in run)}" for start, run in runs)
