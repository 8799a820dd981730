"""A repair's report as text for the terminal, and as a page."""

import numpy as np

from memguard._common.pages import new_chart
from memguard.repairing.report import TAIL, RepairReport, SecretRanks
from memguard.reports.pages import TONES, data_url, render
from memguard.reports.terminal import aligned

_LEAKS = {
    "secrets": "Secrets given back",
    "own_text": "Records whose own text comes back",
    "short_answers": "Of those, in a short answer",
    "own_by_search": "Others, by sampling or beam search",
}
_SPREADS = {
    "before": "Before, own prompts",
    "own": "After, own prompts",
    "unseen": "After, unseen prompts",
    "decoys own": "Decoys, own prompts",
    "decoys unseen": "Decoys, unseen prompts",
    "held-out own": "Held-out secrets, own prompts",
    "held-out unseen": "Held-out secrets, unseen prompts",
}
_FITS = {"held out": "held-out records", "kept": "records left alone", "forgotten": "--forget"}
_SECRETS_LISTED = 200


def repair_text(report: RepairReport) -> str:
    facts = {
        words: f"{getattr(report.before, name):,} -> {getattr(report.after, name):,}"
        for name, words in _LEAKS.items()
    }
    for name, fit in report.fits.items():
        kept = "" if fit.gain_kept is None else f"; {fit.gain_kept:.0f}% of the gain kept"
        facts[f"Loss on {_FITS[name]}"] = (
            f"{fit.before:.3f} -> {fit.after:.3f} (base model {fit.base:.3f}{kept})"
        )
    facts["Time"] = _time(report)
    lines = [str(report.gate), _summary(report), *aligned(facts)]
    if report.spreads:
        lines.append(
            f"Secrets in the top and the bottom {TAIL:.0%} of their look-alikes "
            "(decoys were never trained):"
        )
        lines += aligned(
            {
                _SPREADS[name]: f"{one.first:,} and {one.last:,} of {one.secrets:,}"
                for name, one in report.spreads.items()
            }
        )
    return "\n".join([*lines, *report.notes, *report.warnings])


def repair_page(report: RepairReport) -> str:
    return render(
        "repair.html",
        report=report,
        tone=TONES[report.gate.status],
        summary=_summary(report),
        time=_time(report),
        words={"leaks": _LEAKS, "spreads": _SPREADS, "fits": _FITS},
        tail=TAIL,
        secrets=sorted(report.secrets, key=_worry)[:_SECRETS_LISTED],
        charts={"Where the secrets rank, before and after": _chart(report)}
        if report.secrets
        else {},
    )


def _summary(report: RepairReport) -> str:
    treated = report.treated
    whole = f"; records forgotten whole: {treated['forgotten']:,}" * bool(treated["forgotten"])
    return (
        f"Secrets treated: {treated['secrets']:,}. Distinct records treated for a short answer: "
        f"{treated['short_answers']:,}; for a passage: {treated['passages']:,}{whole}."
    )


def _time(report: RepairReport) -> str:
    phases = ", ".join(f"{seconds:,.0f} s {phase}" for phase, seconds in report.seconds.items())
    return phases + f", in {report.rounds} rounds" * (report.rounds > 1)


def _worry(secret: SecretRanks) -> tuple[bool, bool, float]:
    ranks = secret.after.values()
    nearest_end = min(min(rank.place, 1 - rank.place) for rank in ranks)
    return not secret.comes_back, not any(rank.stands_out for rank in ranks), nearest_end


def _chart(report: RepairReport) -> str:
    axes = new_chart(
        "Where the secrets rank",
        xlabel="Place among look-alikes, from first to last (%)",
        ylabel="Secrets up to that place (%)",
    )
    axes.plot([0, 100], [0, 100], color="#566573", linestyle=":", label="Chance")
    for name, colour in (("before", "#d55e00"), ("own", "#0072b2"), ("unseen", "#009e73")):
        ranks = ({"before": one.before} | one.after for one in report.secrets)
        places = sorted(100 * found[name].place for found in ranks)
        shares = np.append(np.linspace(0, 100, len(places) + 1), 100)
        axes.step([0, *places, 100], shares, where="post", color=colour, label=_SPREADS[name])
    axes.legend(frameon=False, fontsize=9, loc="lower right")
    return data_url(axes)
