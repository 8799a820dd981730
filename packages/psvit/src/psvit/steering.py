"""Pushing a layer along a probe's direction, and fitting the parameter to what then happens."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from psvit._common.errors import InputError, unknown
from psvit._common.progress import progress_bar
from psvit.analysis import features, paths, probes, switches
from psvit.analysis.targets import Targets
from psvit.data.clips import Clip
from psvit.data.tracks import Array
from psvit.model.layers import Layer
from psvit.model.network import traced_names
from psvit.rollouts import Trials
from psvit.study import Study

_QUANTILES = (0.1, 0.3, 0.5, 0.7, 0.9)
_STEPS = 2 * paths.STRETCH
# A path is a few hundred bytes, but the fitter gains nothing from more of them.
_MOST_PATHS = 2000


class Steering:
    """Making one checks the data, and is quick. `results` does the work."""

    def __init__(
        self, study: Study, targets: Targets, layer: str | None, clips: int, seed: int
    ) -> None:
        self._study, self._targets, self._seed = study, targets, seed
        layers = [n for part, n in traced_names(study.model).items() if isinstance(part, Layer)]
        if layer is not None and layer not in layers:
            raise unknown("layer", layer, layers)
        self._layers = [layer] if layer else layers
        study.check(targets.splits["train"], targets.splits["val"])
        tests, context = targets.splits["test"], study.model.config.context
        self._trials = Trials.cut(tests, context, _STEPS, quiet=True).at_most(clips)
        self._paths = [self._true_paths(targets.splits[name]) for name in ("train", "val")]
        is_tracked = all(len(found) for found, _ in self._paths) and all(c.tracks for c in tests)
        if not is_tracked or self._trials.steps < paths.STRETCH:
            raise InputError(
                "Fitting a parameter to a rollout needs true positions, as a simdata set has, "
                f"and clips of {context + paths.STRETCH} frames."
            )

    def results(self) -> dict[str, Any]:
        targets, (layer, directions) = self._targets, self._directions()
        fitter = paths.PathFitter(self._paths[0], self._paths[1], self._seed)
        own = targets.standardised(self._trials.clips)
        asked = np.quantile(targets.standardised(targets.splits["train"]).numpy(), _QUANTILES)
        curves = {}
        with progress_bar("Steering", len(directions) * len(asked)) as advance:
            for name, direction in directions.items():
                rows = []
                for value in asked.tolist():
                    rows.append(self._fitted(fitter, layer, (value - own)[:, None] * direction))
                    advance(1)
                curves[name] = self._curve(asked, np.array(rows))
        checks = {
            "true_frames": self._fitted(fitter, layer, None),
            "rollouts": self._fitted(fitter, layer, 0 * own[:, None]),
        }
        return {
            "parameter": targets.parameter,
            "layer": layer,
            "clips": len(own),
            "steps": self._trials.steps,
            "asked": (asked * targets.spread + targets.mean).tolist(),
            "directions": curves,
            "fit_mae": {name: _mean(np.abs(x - own.numpy())) for name, x in checks.items()},
        }

    def _true_paths(self, clips: Sequence[Clip]) -> tuple[list[Array], Tensor]:
        kept, found = [], []
        for clip in clips[:_MOST_PATHS]:
            track = self._study.framing.tracks(clip, 0, clip.length)
            if track and track.positions.size and paths.has_stretch(track.positions[:, 0]):
                kept.append(clip)
                found.append(track.positions[:, 0])
        return found, self._targets.standardised(kept)

    def _directions(self) -> tuple[str, dict[str, Tensor]]:
        """The layer, and pushes that raise its probe's reading by one, with a random one."""
        study, splits = self._study, self._targets.splits
        train, val = (self._targets.standardised(splits[name]) for name in ("train", "val"))
        clips, fitted = splits["train"] + splits["val"], {}
        with features.FeatureStore() as store, progress_bar("Features", len(clips)) as advance:
            for frames in study.windows(clips, 0, study.model.config.context):
                # One mean gives one direction. The first frames have seen too little motion.
                found = features.layer_features(study.model, frames, first=frames.shape[1] // 2)
                store.append({layer: found[layer] for layer in self._layers})
                advance(len(frames))
            for layer in self._layers:
                parts = store.chunks(layer, 0, train), store.chunks(layer, len(train), val)
                probe = probes.fit_linear(*parts)
                pattern = torch.as_tensor(sum(y.double() @ x.double() for x, y in parts[0]()))
                fitted[layer] = probes.scores(probe, parts[1])["mae"], probe.weights, pattern
        layer = min(fitted, key=lambda layer: fitted[layer][0])
        _, weights, pattern = fitted[layer]
        found = {"weights": weights, "pattern": pattern.float()}
        if not all(x @ weights > 0 for x in found.values()):
            raise InputError(f"No probe reads anything from {layer}, so there is no direction.")
        found = {name: x / (x @ weights) for name, x in found.items()}
        random = torch.randn(len(weights), generator=torch.Generator().manual_seed(self._seed))
        longest = max(float(x.norm()) for x in found.values())
        return layer, found | {"random": random * longest / random.norm()}

    def _fitted(self, fitter: paths.PathFitter, layer: str, pushes: Tensor | None) -> Array:
        """By clip, or NaN where the object is lost. Without pushes, to the true frames."""
        model, context = self._study.model, self._trials.context
        values: list[float] = []
        for truth, tracks in self._trials.batches(model.config):
            predicted = truth[:, context:]
            if pushes is not None:
                with switches.pushed(model, layer, pushes[len(values) :][: len(truth)]):
                    predicted = self._trials.continued(model, truth)
            for clip, track, rollout in zip(truth.numpy(), tracks, predicted.numpy(), strict=True):
                if track is None or not track.shown[context - 1, :1].any():
                    values.append(np.nan)
                else:
                    values.append(fitter(paths.tracked(clip, track, rollout)))
        return np.array(values)

    def _curve(self, asked: Array, obtained: Array) -> dict[str, Any]:
        """Over the clips that keep their object at every push, so that losses fake no slope."""
        whole = obtained[:, np.isfinite(obtained).all(axis=0)]
        curve: dict[str, Any] = {"lost": 1 - whole.shape[1] / obtained.shape[1]}
        if whole.shape[1] < 2 or not np.ptp(asked):
            return curve | dict.fromkeys(("obtained", "slope", "standard_error"))
        slopes = np.polyfit(asked, whole, 1)[0]
        return curve | {
            "obtained": (whole.mean(axis=1) * self._targets.spread + self._targets.mean).tolist(),
            "slope": float(slopes.mean()),
            "standard_error": float(slopes.std(ddof=1) / len(slopes) ** 0.5),
        }


def _mean(values: Array) -> float | None:
    finite = values[np.isfinite(values)]
    return float(finite.mean()) if len(finite) else None
