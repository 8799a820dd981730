"""Writing a result's folder: JSON, CSV, figures and a page that stands alone."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

from probes import __version__
from probes._common.files import PathLike, write_bytes, write_text
from probes._common.output import OutputFolder, optional_folder
from probes._common.pages import render
from probes.reports import figures, pages, tables, text_pages
from probes.reports.pages import Section
from probes.results import (
    PROBE_FOLDER,
    RESULT_FILES,
    Result,
    ResultBuilder,
    write_csv,
    write_json,
    write_result,
)
from probes.studies.trees import Parse

SWEEP_FILES = RESULT_FILES | {"sweep.json", ".sweep.json", "runs"}
PARSE_FILES = {"parse.json", "parse.csv", "index.html", "figures"}
_OF_ONE_MODEL = {"weights", "tokenizer", "source"}
_IN_DEMO = {"Every layer against every level", "One sentence", "By layer", "What they attend to"}
_PAGES: Mapping[str, tuple[str, Callable[[Result], Iterable[Section]]]] = {
    "ancestors": ("Which layers hold each word's ancestors", pages.probe_sections),
    "classify": ("Which layers hold the label", pages.probe_sections),
    "finetune": ("Fine-tuning on sentence labels", pages.tuning_sections),
    "structure": ("Dependency trees by structural probe", pages.structure_sections),
    "heads": ("Attention heads as dependency classifiers", pages.head_sections),
    "vision": ("What a vision transformer sees", pages.vision_sections),
    "compare": ("What changed", pages.comparison_sections),
    "steer": ("Steering", text_pages.steering_sections),
}


class _Heading(NamedTuple):
    title: str
    subject: str
    verdicts: Sequence[Mapping[str, str]] = ()


def slug(text: str) -> str:
    """Safe in a file's name on any system."""
    return re.sub(r"[^\w.]+", "-", text)[-60:].strip("-.")


def output_of(
    run: ResultBuilder, out: PathLike | None, overwrite: bool, *inputs: object
) -> AbstractContextManager[OutputFolder | None]:
    return optional_folder(out, run.command, RESULT_FILES, inputs=inputs, overwrite=overwrite)


def publish(result: Result, folder: OutputFolder | None) -> Result:
    if folder:
        folder.start()
        write_report(result, folder.path)
    return result


def write_report(result: Result, folder: Path) -> None:
    write_result(result, folder)  # first, so that no fault in a figure can lose it
    if result.probe:
        result.probe.save(folder / PROBE_FOLDER)
    write_page(result, folder)


def write_page(result: Result, folder: Path) -> None:
    title, sections = _PAGES[result.command]
    facts = _facts(result) | {"minutes": f"{result.minutes:.1f}"}
    sections = text_pages.text_sections if "test" in result.details else sections
    heading = _Heading(title, result.model, tables.verdicts(result))
    _write_sections(folder, heading, sections(result), result.notes, facts)


def publish_sweep(
    results: Sequence[Result],
    steps: Sequence[int | None],
    places: Sequence[str],
    notes: Sequence[str],
    folder: Path,
) -> None:
    runs = [
        {"model": result.model, "step": step, "folder": place}
        for result, step, place in zip(results, steps, places, strict=True)
    ]
    pairs = zip(results, steps, strict=True)
    rows = [
        {"model": own.model, "step": step, **vars(s)} for own, step in pairs for s in own.scores
    ]
    write_csv(folder / "scores.csv", rows)
    write_json(folder / "sweep.json", {"command": results[0].command, "runs": runs, "notes": notes})
    facts = {k: v for k, v in _facts(results[0]).items() if k not in _OF_ONE_MODEL}
    facts["minutes"] = f"{sum(result.minutes for result in results):.1f}"
    links = {f"{place}/index.html": own.model for own, place in zip(results, places, strict=True)}
    title, sections = _PAGES[results[0].command][0], pages.sweep_sections(results, steps)
    notes = [*notes, *tables.notes_across_models(results)]
    _write_sections(
        folder, _Heading(title, f"{len(results)} models"), sections, notes, facts, links
    )


def publish_parse(found: Parse, probe: Result, output: OutputFolder) -> None:
    output.start()
    words, heads, depths, folder = found.words, found.heads, found.depths, output.path
    rows = [
        {"id": index + 1, "word": word, "head": heads[index], "depth": depths[index]}
        for index, word in enumerate(words)
    ]
    edges = [(word, head - 1) for word, head in enumerate(heads) if head]
    best, chain = probe.best("distance"), probe.best("distance", condition="chain")
    text = (
        f"The minimum spanning tree of the probe's distances at layer {best.layer}, without "
        f"punctuation. On its test set this probe found {best.value:.1%} of the gold edges, "
        f"where a left-to-right chain finds {chain.value:.1%}."
    )
    section = Section(" ".join(words), text, [figures.arcs("tree", words, edges, depths)])
    write_json(folder / "parse.json", {"model": probe.model, **vars(found)})
    write_csv(folder / "parse.csv", rows)
    _write_sections(folder, _Heading("The probe's tree", probe.model), [section], [], _facts(probe))


def publish_demo(results: Sequence[Result], folder: Path) -> None:
    """Each study's table and two of its figures."""
    sections, links = [], {}
    for result in results:
        title, build = _PAGES[result.command]
        parts = list(build(result))
        pictures = [part.pictures[0] for part in parts if part.pictures and part.title in _IN_DEMO]
        sections.append(Section(title, parts[0].text, pictures, parts[0].table))
        links[f"{result.command}/index.html"] = title
    note = (
        "The sentences come from a small grammar written for this project, and are "
        "model-labelled. They are far more regular than real text, so scores here run high."
    )
    facts = {"minutes": f"{sum(result.minutes for result in results):.1f}"}
    _write_sections(
        folder, _Heading("probes demo", results[0].model), sections, [note], facts, links
    )


def _facts(result: Result) -> dict[str, str]:
    facts = {}
    for split, own in result.data.items():
        sizes = (f"{own[key]:,} {key}" for key in ("sentences", "words", "images") if key in own)
        facts[split] = f"{own['path']} ({', '.join(sizes)})"
    for name, value in result.settings.items():
        if value is not None and value != []:
            facts[name] = ", ".join(map(str, value)) if isinstance(value, list) else str(value)
    return facts


def _write_sections(
    folder: Path,
    heading: _Heading,
    sections: Iterable[Section],
    notes: Sequence[str],
    facts: Mapping[str, str],
    links: Mapping[str, str] | None = None,
) -> None:
    sections, names = list(sections), set[str]()
    for picture in (picture for section in sections for picture in section.pictures):
        name = slug(picture.name).lower()
        name += f"-{len(names)}" * (not name or name in names)
        names.add(name)
        write_bytes(folder / "figures" / f"{name}.svg", picture.svg)
    header = heading._asdict() | {"version": __version__}
    page = render("page.html", sections=sections, notes=notes, facts=facts, links=links, **header)
    write_text(folder / "index.html", page)
