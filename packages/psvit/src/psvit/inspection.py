"""`inspect`: where each head attends, and what that follows."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from psvit._common.errors import InputError, note
from psvit._common.progress import progress_bar
from psvit.analysis.attention import Maps, attention_maps, position_similarity
from psvit.analysis.following import SKIPPED_FRAMES, Following, cover
from psvit.checks import check_counts, check_seed
from psvit.data.clips import Clip
from psvit.data.sources import Source
from psvit.model.network import PSViT
from psvit.reports.inspection_page import Shown, page
from psvit.rollouts import Trials
from psvit.study import Study


@torch.no_grad()
def inspect(
    model: PSViT | str | Path,
    data: Source,
    out: str | Path | None = None,
    *,
    split: str = "test",
    clips: int = 100,
    clip: int = 0,
    fps: float | None = None,
    axes: str | None = None,
    grey: bool = False,
    seed: int = 0,
    device: str | torch.device = "auto",
    overwrite: bool = False,
) -> dict[str, Any]:
    """Returns the metrics. With `out`, also writes them as metrics.json, and a page.

    The figures are over at most `clips` clips, and the page draws number `clip` among those.
    """
    check_counts(clips=clips)
    check_seed(seed)
    with Study.open(
        "inspect",
        model,
        data,
        out,
        fps=fps,
        axes=axes,
        grey=grey,
        device=device,
        overwrite=overwrite,
    ) as study:
        config, held_out = study.model.config, study.held_out(split)
        study.check(held_out)
        # Added time positions end with the context. Rotary ones show a full window at many frames.
        wanted = config.context * (2 if config.time_positions == "rotary" else 1)
        trials = Trials.cut(held_out, 1, max(1, wanted - 1), quiet=True).at_most(clips)
        chosen, length = trials.clips, min(wanted, 1 + trials.steps)
        if not 0 <= clip < len(chosen):
            raise InputError(f"There is no clip {clip}: they run from 0 to {len(chosen) - 1}.")
        if not config.registers:
            note("This model has no registers to show. Train with --set registers=4 to have them.")
        metrics = {
            **study.heading(split=split, seed=seed),
            "clips": len(chosen),
            "frames": length,
            **_measured(study, chosen, length, _following(study, chosen, length, seed)),
            "positions": {axis: x.tolist() for axis, x in position_similarity(study.model).items()},
        }
        if study.out:
            study.write(metrics, page(metrics, _shown(study, chosen[clip], length)))
        return metrics


def _following(study: Study, clips: Sequence[Clip], length: int, seed: int) -> Following | None:
    tracks = [track for clip in clips if (track := study.framing.tracks(clip, 0, length))]
    if len(tracks) < max(2, len(clips)) or length <= SKIPPED_FRAMES:
        note("Heads are not ranked: that needs two clips with true positions, of three frames.")
        return None
    return Following(tracks, study.model.config.size, seed)


def _measured(
    study: Study, clips: Sequence[Clip], length: int, following: Following | None
) -> dict[str, Any]:
    config = study.model.config
    # By the attention's name and what attends: heads in space, heads in time, or registers.
    reaches: dict[tuple[str, str], list[Tensor]] = defaultdict(list)
    frames = (clip for batch in study.windows(clips, 0, length) for clip in batch)
    with progress_bar("Attention", len(clips)) as advance:
        for index, clip in enumerate(frames):
            for maps in attention_maps(study.model, clip):
                for kind, (signal, reach) in _signals(maps, config.context).items():
                    reaches[maps.name, kind].append(reach)
                    if following:
                        following.add((maps.name, kind), index, signal, maps.grid)
            advance(1)
    found: dict[str, list[dict[str, Any]]] = {"heads": [], "registers": []}
    for (name, kind), rows in reaches.items():
        for index, reach in enumerate(torch.stack(rows).mean(dim=0).tolist()):
            follows = {"follows": following.scores((name, kind), index) if following else {}}
            if kind == "registers":
                row = {"attention": name, "register": index, "on_patches": reach}
            else:
                row = {"attention": name, "head": index, "axis": kind, "distance": reach}
            found["registers" if kind == "registers" else "heads"].append(row | follows)
    return found


def _signals(maps: Maps, context: int) -> dict[str, tuple[Tensor, Tensor]]:
    """What is set against the true state, (heads, T, patches), and a figure for each head."""
    if maps.axis == "time":
        ages = maps.frames_back()
        oldest = torch.arange(ages.shape[1]).clamp(1, max(1, context - 1))
        full = ages[:, min(context, ages.shape[1]) - 1 :]
        return {"time": (ages / oldest[:, None], full.mean(dim=(1, 2)))}
    signals = {"space": (maps.received(), maps.distance())}
    if maps.has_readers:
        read = maps.read_by_registers()
        signals["registers"] = read, read.sum(dim=2).mean(dim=1)
    return signals


def _shown(study: Study, clip: Clip, length: int) -> Shown:
    frames, track = next(study.windows([clip], 0, length))[0], study.framing.tracks(clip, 0, length)
    shown = Shown(Path(clip.name).name, frames.cpu())
    for maps in attention_maps(study.model, frames):
        if maps.axis == "space":
            shown.space[maps.name] = maps.received().unflatten(2, maps.grid)
            if maps.has_readers:
                shown.registers[maps.name] = maps.read_by_registers().unflatten(2, maps.grid)
        else:
            shares = torch.full((length, maps.patches), 1e-6)
            shares += cover(track, study.model.config.size, maps.grid) if track else 0
            shares /= shares.sum(dim=1, keepdim=True)
            queries = maps.weights[:, : maps.patches]
            shown.time[maps.name] = torch.einsum("hptu,tp->htu", queries, shares)
    return shown
