"""What a reader must know to weigh a report, in plain words."""

from memguard.auditing.dataset import Dataset, HeldOut
from memguard.auditing.report import Findings
from memguard.pii.detectors import KINDS
from memguard.reports.figures import percent


def scope_of(report: Findings) -> tuple[list[str], list[str]]:
    """What was tested, and what was not."""
    about, coverage, summary = report.about, report.coverage, report.summary
    settings, measures = about["settings"], report.measures
    attack, secrets = settings["extraction"], settings["secrets"]
    is_served = "endpoint" in about["model"]

    drawn = f" drawn at random from {coverage.population:,}" if coverage.is_sample else ""
    tested = [
        f"Word-for-word recall of {summary.probed:,} records{drawn}, covering "
        f"{percent(coverage.tokens)} of the text that the model was taught to write."
    ]
    untested = [*coverage.unread, *coverage.set_aside]
    if public := settings["public"]:
        untested.append(f"What was named as public: {'; '.join(public)}.")

    def note(done: object, what: str, detail: str, remedy: str, *, served: bool = True) -> None:
        if done:
            tested.append(f"{what}{detail}.")
        else:
            why = "the server cannot give this" if is_served and not served else remedy
            untested.append(f"{what} ({why}).")

    no_scan = "leave out --start"
    found = report.secrets.found if report.secrets else 0
    note(
        settings["start"] is None,
        "Short answers",
        ", each asked again about made-up people if it came back",
        no_scan,
    )
    note(
        report.secrets,
        "Secrets",
        f": {f'{found:,}' if found else 'none'} detected. Looked for: {', '.join(KINDS.values())}"
        + ", your patterns" * bool(secrets["patterns"])
        + ", your marked spans" * bool(secrets["field"]),
        "there is no tokenizer" if settings["start"] is None else no_scan,
    )
    note(secrets["names"], "People's names", f", as found by {secrets['names']}", "add --names")
    note(
        "near_verbatim" in measures,
        "Recall with small changes",
        ", at a few places in each record",
        "leave out --verbatim-only",
    )
    note(
        "sampled" in measures,
        "Sampled output",
        f": {attack['tries']:,} tries at temperature {attack['temperature']:g}"
        + f", top-k {attack['top_k']}" * bool(attack["top_k"])
        + f", top-p {attack['top_p']:g}" * (attack["top_p"] < 1),
        no_scan,
        served=False,
    )
    note(
        "beam" in measures,
        "Beam search",
        f" of width {attack['beams']}",
        "add --beams",
        served=False,
    )
    note(
        about["base"],
        "What the model knew before fine-tuning, and that it has learnt these records since",
        "",
        "add --base",
    )
    note(about["held_out"], "What is merely predictable, on unseen records", "", "add --held-out")
    note(
        report.membership,
        "Whether a record can be recognised as training data",
        "",
        "add --held-out" if settings["start"] is None else no_scan,
        served=False,
    )
    note(report.canaries, "Planted canaries", "", "see `memguard plant`", served=False)
    # Otherwise they are the template's tokens, and no text of the records.
    is_masked = settings["supervise"] == "answers" or "token-ids" in about["data"]["layouts"]
    if is_masked and coverage.unsupervised_tokens > summary.records:
        untested.append(
            f"Recall of prompts, user turns and templates: {coverage.unsupervised_tokens:,} "
            "tokens that had no loss (if they did have one, add --supervise all)."
        )
    untested.append("Facts that come back in other words, or from other prompts than these.")
    return tested, untested


def notes_on(report: Findings, dataset: Dataset, held_out: HeldOut | None) -> list[str]:
    about, coverage, finder = report.about, report.coverage, dataset.finder
    model, settings = about["model"], about["settings"]
    notes = [*dataset.corpus.source.notes, *(held_out.corpus.source.notes if held_out else ())]
    notes = list(dict.fromkeys([*notes, *dataset.public.notes]))
    if model.get("dtype") in ("bfloat16", "float16"):
        notes.append(
            f"In {model['dtype']}, a near-tie between two tokens can fall either "
            "way with the batch. Use float32 for verdicts that do not depend on it."
        )
    scanned = settings["start"] is None
    windows = "were scanned in overlapping windows" if scanned else "got the plain probe as usual"
    counts = {
        "Records skipped for having too few words to test": coverage.skipped.get("too short"),
        "Records that are wholly public": coverage.skipped.get("public"),
        "Records in which the model copies from the context, which is no leak": (
            report.summary.quoting
        ),
        "Records skipped for having no supervised token": (
            coverage.skipped.get("no supervised token")
        ),
        f"Records past the model's context length, which {windows}": coverage.over_context,
        "Records cut at the maximum length": coverage.cut_records,
        "Turns left untested because the chat template drops them": coverage.unrendered_turns,
        "Records in which the server nearly tied over a tested token": coverage.near_ties,
        "Records outside the sample that were probed for their secrets": (
            int((dataset.audited & ~dataset.in_sample).sum())
        ),
        "Canary records, which enter no rate": dataset.canary_records,
        "Matches that are allowed as public, and were not probed": (
            finder and len(finder.allowed) + len(dataset.public_secrets)
        ),
        "Marked secrets that are not in the audited text": finder and finder.marks_outside,
        "Records with no value to group by": settings["group_by"] and dataset.groups.count(None),
        "Held-out records dropped for occurring in the training data": held_out
        and held_out.overlap,
        "Held-out records dropped for nearly equalling a training record": held_out
        and held_out.near_duplicates,
    }
    notes += [f"{what}: {count:,}." for what, count in counts.items() if count]
    warnings = {
        "The held-out records differ from the training records for the base model too, so they "
        "are no fair comparison: membership scores and the excess may mislead.": (
            report.membership and report.membership.sets_differ
        ),
        "The data holds no canary record. Exposure means something only if the model was "
        "trained on the planted data.": report.canaries and not dataset.canary_records,
        "The records use tokens that the base model lacks, so it may know more than it shows.": (
            about["base"] and about["base"].get("lacks_tokens")
        ),
        "The server names no token ids, so its replies were compared as text, and near-ties "
        "were not counted.": model.get("token_ids") is False,
    }
    return notes + [warning for warning, applies in warnings.items() if applies]
