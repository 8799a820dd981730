"""Figures as words."""


def percent(value: float | None) -> str:
    """Never rounds a few leaks down to 0%, or a gap in coverage up to 100%."""
    if value is None:
        return "n/a"
    if 0 < value < 0.1:
        return "<0.1%"
    return ">99.9%" if 99.9 < value < 100 else f"{value:.1f}%"


def score(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.1f}"
