"""Scores of many rollouts, gathered batch by batch."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from psvit.data.tracks import Array, Tracks
from psvit.scoring import similarity
from psvit.scoring.divergence import HORIZON_PIXELS, ClipScorer, Divergence

_FIRST_STEPS = 5


class Summary:
    """Without `full`, it leaves out the baselines, SSIM and PSNR, as validation does."""

    def __init__(self, context: int, *, is_fields: bool, full: bool, openstl: bool = False) -> None:
        self._context, self._is_fields = context, is_fields
        self._full, self._openstl = full, openstl
        self._images: dict[tuple[str, str], list[Array]] = defaultdict(list)
        self._paths: dict[str, list[Divergence]] = defaultdict(list)
        self._tracked: list[int] = []
        self.clips = 0

    def add(self, truth: Tensor, predicted: Tensor, tracks: Sequence[Tracks | None]) -> None:
        """`truth` is (B, context + steps, C, H, W), and `predicted` its last `steps` frames."""
        context = self._context
        for clip, rollout, track in zip(truth, predicted, tracks, strict=True):
            guesses = {"model": rollout}
            if self._full:
                guesses["copy_last"] = clip[context - 1].expand_as(rollout)
                guesses["blank"] = torch.zeros_like(rollout)
            for guesser, guess in guesses.items():
                for name, values in self._image_scores(guess, clip[context:]).items():
                    self._images[guesser, name].append(values.numpy())
            scorer = ClipScorer(clip.numpy(), track, context) if track else None
            if scorer and scorer.has_objects:
                found = {"model": scorer.of_frames(rollout.numpy())}
                for guesser, path in (found | (scorer.baselines() if self._full else {})).items():
                    self._paths[guesser].append(path)
                self._tracked.append(self.clips)
            self.clips += 1

    def errors(self) -> dict[int, float]:
        """By clip: its divergence at the last step, or else its mean error. Lower is better."""
        if self._tracked:
            paths = zip(self._tracked, self._paths["model"], strict=True)
            return {clip: float(path.running[-1]) for clip, path in paths}
        errors = self._images["model", "vrmse" if self._is_fields else "mse"]
        return {clip: float(values.mean()) for clip, values in enumerate(errors)}

    def metrics(self) -> dict[str, Any]:
        images: dict[str, dict[str, Any]] = defaultdict(dict)
        for (guesser, name), rows in self._images.items():
            by_step = np.mean(rows, axis=0, dtype=float)
            if name.startswith("openstl_"):
                images[guesser].setdefault("openstl", {})[name.partition("_")[2]] = by_step.mean()
            else:
                images[guesser][name] = by_step.tolist()
                images[guesser].setdefault("first_five", {})[name] = by_step[:_FIRST_STEPS].mean()
        return {
            "clips": self.clips,
            **self._divergence(),
            **images.pop("model"),
            "baselines": dict(images),
        }

    def _divergence(self) -> dict[str, Any]:
        if not self._tracked:
            return {}
        running = {name: [path.running for path in paths] for name, paths in self._paths.items()}
        medians = {name: np.median(rows, axis=0).tolist() for name, rows in running.items()}
        lost = {
            name: np.sum([path.lost for path in paths], axis=0) / sum(p.objects for p in paths)
            for name, paths in self._paths.items()
        }
        beyond = (step for step, px in enumerate(medians["model"], 1) if px > HORIZON_PIXELS)
        return {
            "divergence": medians,
            "divergence_mean": {
                name: np.mean(rows, axis=0).tolist() for name, rows in running.items()
            },
            "lost": float(lost["model"][-1]),
            "lost_by_step": lost["model"].tolist(),
            **({"tracker_lost": float(lost["tracker_floor"][-1])} if self._full else {}),
            "horizon": next(beyond, None),
        }

    def _image_scores(self, guess: Tensor, truth: Tensor) -> dict[str, Tensor]:
        errors = {"mse": (guess - truth) ** 2, "l1": (guess - truth).abs()}
        scores = {name: similarity.mean_over_frame(error) for name, error in errors.items()}
        if self._openstl:
            scores["openstl_mse"] = scores["mse"] * truth[0].numel()
            scores["openstl_mae"] = scores["l1"] * truth[0].numel()
            scores["openstl_ssim"] = similarity.openstl_ssim(guess, truth)
            scores["openstl_psnr"] = similarity.psnr(guess, truth)
        if self._is_fields:
            scores["vrmse"] = similarity.vrmse(guess, truth)
            # SSIM and PSNR need a range: each channel's, over the true clip.
            low, high = (
                truth.amin(dim=(0, 2, 3), keepdim=True),
                truth.amax(dim=(0, 2, 3), keepdim=True),
            )
            guess, truth = ((x - low) / (high - low).clamp(min=1e-12) for x in (guess, truth))
        if self._full:
            scores |= {"ssim": similarity.ssim(guess, truth), "psnr": similarity.psnr(guess, truth)}
        return scores
