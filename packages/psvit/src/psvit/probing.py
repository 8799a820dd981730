"""`probe`: how well a simulation's parameter can be read from a model's layers."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from psvit._common.errors import InputError, note
from psvit._common.progress import progress_bar
from psvit.analysis import features, probes
from psvit.analysis.features import REGISTERS, FeatureStore
from psvit.analysis.probes import Chunks
from psvit.analysis.targets import Targets, chosen_parameter, targets_for
from psvit.checks import check_counts, check_seed
from psvit.data.sources import Source
from psvit.model.network import PSViT
from psvit.reports.probe_page import page
from psvit.study import Study

_RANDOM, _PIXELS = "random/", "pixels"
_MOST_CELLS = 16


@torch.no_grad()
def probe(
    model: PSViT | str | Path,
    data: Source,
    out: str | Path | None = None,
    *,
    parameter: str | None = None,
    start: int = 0,
    contexts: int = 1,
    cells: int = 1,
    spans: int = 3,
    grey: bool = False,
    seed: int = 0,
    device: str | torch.device = "auto",
    overwrite: bool = False,
) -> dict[str, Any]:
    """Returns the metrics. With `out`, also writes them as metrics.json, and a page.

    The model sees `contexts` contexts of each clip, from frame `start`. Patches are pooled into
    `cells` a side, and each context into `spans` stretches. Probes are fitted on the train split,
    chosen on val, and scored on test and ood.
    """
    check_counts(contexts=contexts, cells=cells, spans=spans)
    check_seed(seed)
    if start < 0 or cells > _MOST_CELLS:
        raise InputError(f"start must be 0 or more, and cells at most {_MOST_CELLS}.")
    with Study.open(
        "probe", model, data, out, grey=grey, device=device, overwrite=overwrite
    ) as study:
        parameter = chosen_parameter(study.data, parameter)
        window = range(start, start + contexts * study.model.config.context)
        targets = targets_for(study.data, parameter, window.stop, study.recorded_split, seed)
        study.check(*targets.splits.values())
        if not study.model.config.registers:
            note("This model has no registers to probe. Train with --set registers=4 to have them.")
        with FeatureStore() as store:
            _extract(study, targets, store, window, seed, cells=cells, spans=spans * contexts)
            found = _probed(store, targets, seed)
        metrics = {
            **study.heading(
                parameter=parameter,
                start=start,
                contexts=contexts,
                cells=cells,
                spans=spans,
                seed=seed,
            ),
            "clips": {name: len(clips) for name, clips in targets.splits.items()},
            "target": {"mean": targets.mean, "spread": targets.spread},
            **found,
        }
        if study.out:
            study.write(metrics, page(metrics))
        return metrics


def _extract(
    study: Study, targets: Targets, store: FeatureStore, window: range, seed: int, **pooling: int
) -> None:
    clips = [clip for part in targets.splits.values() for clip in part]
    twin = features.untrained(study.model, seed)
    with progress_bar("Features", len(clips)) as advance:
        for frames in study.windows(clips, window.start, len(window)):
            random = features.layer_features(twin, frames, **pooling)
            store.append(features.layer_features(study.model, frames, **pooling))
            store.append({_RANDOM + name: rows for name, rows in random.items()})
            store.append({_PIXELS: features.pixel_features(frames)})
            advance(len(frames))


def _probed(store: FeatureStore, targets: Targets, seed: int) -> dict[str, Any]:
    values = {name: targets.standardised(clips) for name, clips in targets.splits.items()}
    ends = dict(zip(values, itertools.accumulate(map(len, values.values())), strict=True))

    def splits_of(names: str | list[str]) -> dict[str, Chunks]:
        return {split: store.chunks(names, ends[split] - len(y), y) for split, y in values.items()}

    fitted = {}
    with progress_bar("Probes", len(store.names)) as advance:
        for name in store.names:
            fitted[name] = _fitted(splits_of(name), seed)
            advance(1)
    layers = [n for n in store.names if _RANDOM + n in store.names and n != REGISTERS]
    stacked = splits_of(layers)
    shares, mix = probes.fit_mix(stacked["train"], stacked["val"], seed)
    mixed = {split: functools.partial(_mapped, mix, chunks) for split, chunks in stacked.items()}
    return {
        **_by_layer(fitted, layers, ""),
        "mix": _fitted(mixed, seed),
        "mix_shares": dict(zip(layers, shares.tolist(), strict=True)),
        "controls": {
            "mean": _scored(lambda x: torch.zeros(len(x)), splits_of(_PIXELS)),
            "random_weights": _by_layer(fitted, layers, _RANDOM),
            "pixels": fitted[_PIXELS],
        },
    }


def _mapped(change: Callable[[Tensor], Tensor], chunks: Chunks) -> Iterator[tuple[Tensor, Tensor]]:
    return ((change(x), y) for x, y in chunks())


def _fitted(splits: Mapping[str, Chunks], seed: int) -> dict[str, Any]:
    train, val = splits["train"], splits["val"]
    return {
        "linear": _scored(probes.fit_linear(train, val), splits),
        "mlp": _scored(probes.fit_mlp(train, val, seed), splits),
    }


def _scored(guess: Callable[[Tensor], Tensor], splits: Mapping[str, Chunks]) -> dict[str, Any]:
    return {name: probes.scores(guess, part) for name, part in splits.items() if name != "train"}


def _by_layer(fitted: Mapping[str, Any], names: list[str], prefix: str) -> dict[str, Any]:
    layers = {name: fitted[prefix + name] for name in names}
    best = {
        kind: min((found[kind]["val"]["mae"], name) for name, found in layers.items())[1]
        for kind in ("linear", "mlp")
    }
    return {"layers": layers, "best_layer": best, REGISTERS: fitted.get(prefix + REGISTERS)}
