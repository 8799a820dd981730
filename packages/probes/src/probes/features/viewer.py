"""A vision transformer with a class token."""

import inspect
import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from probes._common.devices import resolve_device
from probes._common.errors import InputError, first_line
from probes._common.files import PathLike
from probes.features import cache, loading
from probes.features.options import Extraction
from probes.readers.images import Images, read_image

_BATCH_TOKENS = 2048
_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}


class Viewer:
    def __init__(self, model: PathLike, size: int | None, options: Extraction) -> None:
        self.name, self._options = os.fspath(model), options
        self.device = resolve_device(options.device, float64=True)
        self.dtype = loading.resolve_dtype(options.dtype, self.device)
        whole = loading.load(transformers.AutoConfig, self.name, "config")
        self._config = config = getattr(whole, "vision_config", whole)
        patch = getattr(config, "patch_size", None)
        if (
            not isinstance(patch, int)
            or hasattr(config, "depths")
            or config.model_type == "vit_mae"
        ):
            raise InputError(f"{self.name} is not a plain vision transformer, as ViT and DINO are.")
        self.notes: list[str] = []
        self._processing: dict[str, Any] = _IMAGENET | self._preprocessor()
        own = self._processing.get("crop_size") or self._processing.get("size") or config.image_size
        self.size: int = size or (min(filter(None, own.values())) if isinstance(own, dict) else own)
        if self.size < patch or self.size % patch:
            raise InputError(f"--size must be a multiple of {patch}, the patch of {self.name}.")
        self.side: int = self.size // patch
        self.depth: int = config.num_hidden_layers

    def _preprocessor(self) -> dict[str, Any]:
        place, revision = loading.split_revision(self.name)
        try:
            found = transformers.ImageProcessingMixin.get_image_processor_dict(
                place, revision=revision
            )
        except OSError:
            self.notes.append(
                f"{self.name} has no preprocessor config: ImageNet's colours are used."
            )
            return {}
        return {key: value for key, value in found[0].items() if value is not None}

    @cached_property
    def module(self) -> Any:
        with torch.random.fork_rng([]):
            model = loading.load_weights(
                transformers.AutoModel, self.name, dtype=self.dtype, attn_implementation="eager"
            )
        return getattr(model, "vision_model", model).to(self.device).eval()

    @torch.no_grad()
    def _run(self, paths: Sequence[Path], **wanted: bool) -> Any:
        pixels = torch.from_numpy(np.stack([read_image(path, self.size) for path in paths])) / 255
        if self._processing.get("do_normalize", True):
            mean, deviation = (torch.tensor(self._processing[key]) for key in _IMAGENET)
            pixels = (pixels - mean) / deviation
        can_resize = "interpolate_pos_encoding" in inspect.signature(self.module.forward).parameters
        if can_resize and self.size != self._config.image_size:
            wanted["interpolate_pos_encoding"] = True
        try:
            out = self.module(pixels.permute(0, 3, 1, 2).to(self.device, self.dtype), **wanted)
        except (ValueError, RuntimeError) as error:
            raise InputError(
                f"{self.name} fails on {self.size} px ({first_line(error)})."
            ) from error
        if out.last_hidden_state.shape[1] <= self.side**2:
            raise InputError(f"{self.name} has no class token, so it has no map to draw.")
        loading.check_finite(out.last_hidden_state, self.name, "at its last layer")
        return out

    def maps(self, path: Path, layer: int) -> Tensor:
        """[heads, side, side]: from the class token to the patches, which follow any registers."""
        weights: Tensor = self._run([path], output_attentions=True).attentions[layer - 1]
        return weights[0, :, 0, -(self.side**2) :].reshape(-1, self.side, self.side).float().cpu()

    def class_tokens(self, images: Images, digest: str) -> cache.Entry:
        """A row for each image, at layers 1 to `depth`, after the model's final norm."""
        step, dtype = max(1, _BATCH_TOKENS // self.side**2), loading.dtype_name(self.dtype)
        content = {
            "model": loading.digest_with_config(self._config, loading.weights_digest(self.module)),
            "images": digest,
            "rows": len(images.paths),
            "width": self._config.hidden_size,
            "colours": [self._processing.get(key) for key in (*_IMAGENET, "do_normalize")],
        }
        shared = {"size": str(self.size), "dtype": dtype}
        origin = {"model": self.name, "data": str(images.root.resolve())}
        entry = cache.Entry(self._options.cache_folder, content | shared, origin | shared)
        norms = (
            getattr(self.module, name, None) for name in ("layernorm", "post_layernorm", "norm")
        )
        norm = next(filter(None, norms), torch.nn.Identity())
        batches = [
            images.paths[start : start + step] for start in range(0, len(images.paths), step)
        ]

        @torch.no_grad()
        def extract(number: int, lacking: Sequence[int]) -> None:
            states = self._run(batches[number], output_hidden_states=True).hidden_states
            for layer in lacking:
                entry.write(layer, [number * step], [norm(states[layer][:, 0]).cpu().contiguous()])

        layers = range(1, self.depth + 1)
        cache.reserve([entry], layers, self.name)
        entry.fill(layers, [len(batch) for batch in batches], extract, "Extracting")
        return entry
