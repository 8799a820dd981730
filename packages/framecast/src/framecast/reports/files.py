"""The files that commands write: a page beside its JSON."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from framecast._common.output import (
    OutputFolder,
    check_outside_exports,
    optional_folder,
)
from framecast._common.pages import new_chart, render, svg
from framecast._common.pictures import png
from framecast._common.stored import stamped, to_json
from framecast.codecs import SIDE, Array, Frames
from framecast.codecs.video import Segment
from framecast.dataset import ClipDataset, subsample
from framecast.evaluation import Evaluation
from framecast.generate import Prediction
from framecast.prediction import Query, describe_answer, first_prompt
from framecast.reports import text
from psvit import PSViTConfig

PAGE = "index.html"
_JSON = {"preview": "preview.json", "evaluate": "metrics.json", "attention": "attention.json"}
_PREVIEW_STRIPS, _LONGEST_CAPTION = 12, 300
_HEAT = np.array([255, 190, 0])[:, None, None]


@dataclass(frozen=True)
class FilmStrip:
    place: str
    caption: str
    rows: dict[str, tuple[list[bytes], str]]  # by title: frames, and what they say
    is_short: bool


def report_folder(
    out: str | Path | None, command: str, *inputs: object, overwrite: bool
) -> AbstractContextManager[OutputFolder | None]:
    if out is not None:
        check_outside_exports(out)
    return optional_folder(out, command, (PAGE, _JSON[command]), inputs=inputs, overwrite=overwrite)


def write_preview(folder: OutputFolder, results: Mapping[str, Any], clips: ClipDataset) -> None:
    if clips.search:
        strips = [_training_strip(clips, number) for number in range(_PREVIEW_STRIPS)]
    else:
        strips = [film_strip(clips, i) for i in subsample(range(len(clips)), _PREVIEW_STRIPS)]
    _write(folder, "preview", results, results=results, strips=strips)


def write_evaluation(folder: OutputFolder, metrics: Mapping[str, Any], result: Evaluation) -> None:
    picks = result.highlights().items()
    shown = {name: [film_strip(result.clips, x.index, x) for x in part] for name, part in picks}
    chart = metrics["confidence"] and _selection_chart(metrics)
    _write(folder, "evaluate", metrics, metrics=metrics, shown=shown, chart=chart)


def write_attention(
    folder: OutputFolder, maps: Sequence[Any], queries: Sequence[Query], config: PSViTConfig
) -> None:
    shown = []
    for one, prompt in zip(maps, map(first_prompt, queries), strict=True):
        overlays = {layer: _overlays(prompt, weights) for layer, weights in one["spatial"].items()}
        chart = _temporal_chart(prompt, one["temporal"])
        shown.append({"result": one, "frames": _pngs(prompt), "overlays": overlays, "chart": chart})
    _write(folder, "attention", {"inputs": maps}, shown=shown, config=config)


def _write(folder: OutputFolder, command: str, stored: Mapping[str, Any], **values: Any) -> None:
    page = render(f"{command}.html", text=text, **values)
    folder.write({PAGE: page, _JSON[command]: to_json(stamped(stored, "psvit", "torch"))})


def film_strip(clips: ClipDataset, index: int, predicted: Prediction | None = None) -> FilmStrip:
    task, example, answer = clips.task, clips.examples[index], clips.answer(index)
    truth = describe_answer(task.answer, clips.truth(index))
    rows = {"Input": (_pngs(clips.prompt(index)), ""), "Truth": (_pngs(answer), truth)}
    if predicted is not None:
        said = describe_answer(task.answer, predicted.answer)
        if not task.metrics.is_right_or_wrong:
            said = f"{said} {text.scored(task.metrics.main, predicted.judged.merit)}"
        # What follows an answer's end is never read.
        end = max(1, 2 * len(predicted.answer)) if isinstance(predicted.answer, tuple) else None
        rows["Model"] = _pngs(predicted.frames[:end]), said
        if predicted.windows is not None:  # it saw those, and not the prompt
            rows["Input"] = _pngs(clips.frames(index, 0)), ""
            rows["The windows that it searched"] = _pngs(predicted.windows), ""
    values = (example.fields[codec.field] for codec in task.inputs)
    caption = " ".join(x for x in values if isinstance(x, str))[-_LONGEST_CAPTION:]
    # The last folder may be the class; those above it may be private.
    place = "/".join(Path(example.place).parts[-2:])
    value = example.fields[task.answer.field]
    place += f", from frame {value.start}" if isinstance(value, Segment) and value.start else ""
    return FilmStrip(place, caption, rows, len(answer) == 1)


def _training_strip(clips: ClipDataset, number: int) -> FilmStrip:
    rng = np.random.default_rng(number)
    clip, prompt = clips.training_clip(int(rng.integers(len(clips))), rng)
    given, mask = np.split(clip["frames"], [prompt])
    caption = "The first frame's window, the last one's and this one's"
    return FilmStrip("", caption, {"Input": (_pngs(given), ""), "Truth": (_pngs(mask), "")}, True)


def _selection_chart(metrics: Mapping[str, Any]) -> bytes:
    curve, baseline = metrics["confidence"]["curve"], metrics["baseline"]
    labels = {"xlabel": "Share answered, %", "ylabel": "Right, of those answered, %"}
    axes = new_chart("Accuracy when the least confident abstain", (5.6, 3.3), **labels)
    points = [100 * x["answered"] for x in curve], [x["accuracy"] for x in curve]
    axes.plot(*points, marker="o", markersize=4, clip_on=False, label="The model")
    if "accuracy" in baseline:
        axes.axhline(baseline["accuracy"], color="grey", ls="--", label="The baseline, on all")
    axes.set_xlim(0, 100)
    axes.set_ylim(top=min(100.5, axes.get_ylim()[1]))
    axes.legend(frameon=False)
    return svg(axes.figure)


def _overlays(frames: Frames, weights: Sequence[Any]) -> list[bytes]:
    """Amber where a patch receives more than an even share; fully so from four shares up."""
    shares = np.array(weights)
    shares = shares / shares.mean(axis=(1, 2), keepdims=True).clip(1e-12)
    zoom = SIDE // shares.shape[1]
    heat = 0.75 * np.sqrt(((shares - 1) / 3).clip(0, 1)).repeat(zoom, 1).repeat(zoom, 2)[:, None]
    return _pngs(((1 - heat) * frames + heat * _HEAT) / 255)


def _temporal_chart(frames: Frames, weights: Mapping[str, Sequence[float]]) -> bytes:
    """A line for each layer, above the frames themselves."""
    from matplotlib.figure import Figure

    count = len(frames)
    width = min(10, max(4.5, 0.7 * count))
    side = (width - 0.7) / count  # of a frame, in inches, beside the axis's labels
    figure = Figure(figsize=(width, 2.9 + side), layout="constrained")
    chart, film = figure.subplots(2, sharex=True, height_ratios=(2.4, side))
    for layer, curve in weights.items():
        chart.plot(curve, marker="o", markersize=4, clip_on=False, label=layer)
    chart.set(ylabel="weight", ylim=(0, None), xticks=range(count))
    chart.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, fontsize=9, ncols=4, loc="outside upper center")
    strip = np.hstack(list(frames.transpose(0, 2, 3, 1)))
    film.imshow(strip, extent=(-0.5, count - 0.5, 0, 1), interpolation="none", aspect="auto")
    film.vlines(np.arange(count - 1) + 0.5, 0, 1, "white")
    film.axis("off")
    return svg(figure)


def _pngs(frames: Array) -> list[bytes]:
    frames = frames if frames.dtype == np.uint8 else (255 * frames).round().astype(np.uint8)
    return [png(frame.transpose(1, 2, 0)) for frame in frames]
