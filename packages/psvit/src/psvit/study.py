"""A model with the data that it is studied on: what every command with a report starts from."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from psvit import storage
from psvit._common.errors import note
from psvit._common.output import OutputFolder, optional_folder
from psvit.data.clips import UNSPLIT, Clip, Data
from psvit.data.framing import Framing, as_floats
from psvit.data.sources import Source, open_source, source_name
from psvit.data.splitting import for_evaluation, is_whole
from psvit.model.network import PSViT

METRICS, PAGE = "metrics.json", "index.html"
_BATCH_TOKENS = 4096


@dataclass(frozen=True)
class Study:
    model: PSViT
    run: Mapping[str, Any]  # empty for a model that came without its folder
    data: Data
    data_name: str
    grey: bool
    out: OutputFolder | None

    @classmethod
    @contextmanager
    def open(
        cls,
        command: str,
        model: PSViT | str | Path,
        source: Source,
        out: str | Path | None,
        *,
        fps: float | None = None,
        axes: str | None = None,
        grey: bool,
        device: str | torch.device,
        overwrite: bool,
    ) -> Iterator[Self]:
        results, inputs = (PAGE, METRICS), (model, source)
        with optional_folder(out, command, results, inputs=inputs, overwrite=overwrite) as output:
            run: dict[str, Any] = {}
            if not isinstance(model, PSViT):
                folder = storage.model_folder(model)
                model, run = storage.load(folder, device=device), storage.read_run(folder)
            data = open_source(source, fps=storage.frame_rate(run, fps), axes=axes)
            if data.is_sequential:
                data = Data({UNSPLIT: data.splits["val"]})
                note(f"Of a stream, the first {len(data.clips())} clips are scored.")
            yield cls(model.eval(), run, data, source_name(source), grey, output)

    @property
    def framing(self) -> Framing:
        return Framing.of(self.model.config)

    @property
    def recorded_split(self) -> Mapping[str, Any]:
        return self.run.get("split", {})  # type: ignore[no-any-return]

    def held_out(self, split: str) -> list[Clip]:
        return for_evaluation(self.data, split, self.recorded_split)

    def check(self, *parts: Sequence[Clip]) -> None:
        self.framing.check([clip for part in parts for clip in part], may_drop_colour=self.grey)

    def windows(self, clips: Sequence[Clip], start: int, length: int) -> Iterator[Tensor]:
        """Batches of the same frames of each clip, on the model's device."""
        rows, columns = self.model.config.grid()
        size = max(1, _BATCH_TOKENS // (length * rows * columns))
        for first in range(0, len(clips), size):
            batch = clips[first : first + size]
            read = (self.framing.read(c, start, start + length) for c in batch)
            yield torch.stack([as_floats(frames) for frames in read]).to(self.model.mean.device)

    def heading(self, **settings: object) -> dict[str, Any]:
        """What every metrics.json begins with."""
        progress = self.run.get("progress", {})
        return {
            "settings": {**settings, "data": self.data_name},
            "model": dataclasses.asdict(self.model.config),
            "overlap": {"can_be_checked": is_whole(self.recorded_split)},
            "training": {
                "parameters": sum(weight.numel() for weight in self.model.parameters()),
                "steps": progress.get("step"),
                "minutes": progress["seconds"] / 60 if progress else None,
                "seed": self.run.get("recipe", {}).get("seed"),
            },
        }

    def write(self, metrics: Mapping[str, Any], page: str) -> None:
        assert self.out is not None
        self.out.write({PAGE: page, METRICS: storage.stamped_json(metrics)})
