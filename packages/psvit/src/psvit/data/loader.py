"""Training examples and their batches. Example n depends on the seed and n alone, to resume."""

import functools
import io
import math
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

from psvit._common.errors import InputError
from psvit._common.progress import with_progress
from psvit.config import PSViTConfig, Recipe
from psvit.data.clips import Array, Clip, Data, Transform, as_floats

Example = Tensor | Mapping[str, Tensor]
Examples = Callable[[int], Example]
Order = tuple[int, Sequence[int]]  # which kind of examples, and their numbers
_MOST_CACHED_BYTES, _MOST_SHARED = 2**30, 32
_MOST_CACHED_FIELD_BYTES = 2**27  # xarray's reads are slow, but far quicker than a video's


def training_examples(
    data: Data, clips: Sequence[Clip], config: PSViTConfig, recipe: Recipe
) -> tuple[Examples, Examples, bool]:
    """Those of plain steps and of scheduled sampling, and whether they are slow to read."""
    transform, has_rope = Transform.of(config), config.time_positions == "rotary"
    extras = recipe.extra_frames, recipe.rollout_frames
    lengths = [config.context + 1 + extra * has_rope for extra in extras]
    if data.endless:
        draw = functools.partial(_endless, data.endless, transform, recipe.seed)
        plain, long = (min(length, *(clip.length for clip in clips)) for length in lengths)
        return functools.partial(draw, plain), functools.partial(draw, long), False
    sampler, (plain, long) = WindowSampler(clips, transform, lengths, recipe.seed), lengths
    return functools.partial(sampler, plain), functools.partial(sampler, long), sampler.is_slow


def _endless(
    make: Callable[[int, int], Array | Clip],
    transform: Transform,
    seed: int,
    length: int,
    number: int,
) -> Example:
    made = make((seed << 40) + number, length)
    if isinstance(made, Clip):
        transform.check_fit(made, may_drop_colour=True)
        return _example(transform.read(made, 0, length), transform.beside(made, 0, length))
    return transform.apply(made)


def _example(frames: Tensor, beside: Mapping[str, Tensor]) -> Example:
    return {"frames": frames, **beside} if beside else frames


class WindowSampler:
    """Runs of frames of one of the `lengths`, or all of a shorter clip, drawn evenly."""

    def __init__(
        self, clips: Sequence[Clip], transform: Transform, lengths: Iterable[int], seed: int
    ) -> None:
        self._clips, self._transform, self._seed = clips, transform, seed
        self._ends = {
            n: np.cumsum([max(clip.length - n, 0) + 1 for clip in clips]) for n in lengths
        }
        self._cached: dict[int, Tensor] = {}
        slow = [index for index, clip in enumerate(clips) if clip.is_decoded or clip.is_slow]
        frame_bytes = (
            transform.channels * math.prod(transform.size) * (4 if transform.is_fields else 1)
        )
        most = _MOST_CACHED_FIELD_BYTES if clips[0].is_slow else _MOST_CACHED_BYTES
        self.is_slow = frame_bytes * sum(clips[i].length for i in slow) > most
        if slow and not self.is_slow:
            for index in with_progress("Decoding", slow):
                self._cached[index] = transform.read(clips[index], 0, clips[index].length)

    def __call__(self, length: int, number: int) -> Example:
        ends = self._ends[length]
        place = int(np.random.default_rng([self._seed, number]).integers(ends[-1]))
        index = int(np.searchsorted(ends, place, side="right"))
        start = place - (int(ends[index - 1]) if index else 0)
        clip = self._clips[index]
        stop = min(start + length, clip.length)
        if index in self._cached:
            frames = self._cached[index][start:stop]
        else:
            frames = self._transform.read(clip, start, stop)
        return _example(frames, self._transform.beside(clip, start, stop))


def batches(
    examples: Sequence[Examples], orders: Iterable[Order], workers: int, device: torch.device
) -> Iterator[dict[str, Tensor]]:
    for batch in DataLoader(
        _Batches(examples),
        batch_size=None,
        sampler=orders,
        num_workers=workers,
        pin_memory=device.type == "cuda",
        generator=torch.Generator(),
    ):
        if isinstance(batch, InputError):
            raise batch
        yield batch


class _Batches(Dataset[Any]):
    def __init__(self, examples: Sequence[Examples]) -> None:
        self._examples = examples

    def __getitem__(self, order: Order) -> dict[str, Tensor] | InputError:
        try:
            return _collate([self._examples[order[0]](number) for number in order[1]])
        except InputError as error:
            return error  # raised, it would come back from a worker wrapped in a traceback

    def __getstate__(self) -> bytes:
        _Pickler(file := io.BytesIO()).dump(self._examples)
        return file.getvalue()

    def __setstate__(self, state: bytes) -> None:
        self._examples = pickle.loads(state)


class _Pickler(ForkingPickler):
    """Shares the first few tensors with a worker, and copies the rest.

    Each that is shared takes a file descriptor, and a fork server passes on about 250 at most.
    """

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._shared: dict[int, object] = {}

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Tensor) or value.layout != torch.strided:
            return NotImplemented
        storage = value.untyped_storage()
        if id(storage) in self._shared or len(self._shared) < _MOST_SHARED:
            self._shared[id(storage)] = storage
            return NotImplemented
        # A view would take all of its base along.
        return pickle.loads, (pickle.dumps(value.detach().clone()),)


def _collate(examples: Sequence[Example]) -> dict[str, Tensor]:
    """Shorter examples are padded at the end, which no earlier frame can see, and masked there."""
    items = [item if isinstance(item, Mapping) else {"frames": item} for item in examples]
    key, axes = ("paths", 3) if "paths" in items[0] else ("frames", 4)
    clips, masks = [torch.as_tensor(item[key]) for item in items], []
    is_masked = any("loss_mask" in item for item in items)
    for item, clip in zip(items, clips, strict=True):
        masks.append(mask := torch.as_tensor(item.get("loss_mask", torch.ones(len(clip)))).float())
        is_clip = clip.ndim == axes and len(clip) > 1 and clip.shape[1:] == clips[0].shape[1:]
        if not is_clip or mask.shape != clip.shape[:1]:
            raise InputError(
                "An example needs frames (T, C, H, W) of one size, with T of 2 or more, and any "
                f"loss_mask as (T,); got {tuple(clip.shape)} and {tuple(mask.shape)}."
            )
        if not is_masked:
            # One frame shows no motion, so the first prediction is a guess that only adds noise.
            mask[1] = len(mask) == 2
    batch = {key: _padded(clips), "loss_mask": _padded(masks)}
    if any("shown" in item for item in items):
        shown = [torch.as_tensor(item.get("shown", item["frames"])) for item in items]
        if [x.shape for x in shown] != [clip.shape for clip in clips]:
            raise InputError("An example's shown frames must have the shape of its frames.")
        batch["shown"] = _padded(shown)
    for name, shaped in (("actions", _actions), ("constants", _constants)):
        if any(name in item for item in items):
            given = (torch.as_tensor(item.get(name, ())).float() for item in items)
            parts = list(map(shaped, given, clips))
            if len({x.shape[name == "actions"] for x in parts}) > 1:
                raise InputError(f"The examples of a batch differ in their number of {name}.")
            batch[name] = _padded(parts)
    return batch


def last_targets(mask: Tensor) -> Tensor:
    """(B,): each example's last frame that counts in a batch's `loss_mask`. Padding follows it."""
    return mask.shape[1] - 1 - (mask > 0).flip(1).int().argmax(dim=1)


def _actions(actions: Tensor, clip: Tensor) -> Tensor:
    """The last frame needs none, and gets zeros."""
    if actions.ndim != 2 or len(clip) - len(actions) not in (0, 1):
        raise InputError(
            f"An example of {len(clip)} frames needs actions of ({len(clip)}, A) or "
            f"({len(clip) - 1}, A); got {tuple(actions.shape)}."
        )
    return torch.nn.functional.pad(actions, (0, 0, 0, len(clip) - len(actions)))


def _constants(constants: Tensor, clip: Tensor) -> Tensor:
    if constants.shape[1:] != clip.shape[2:]:
        raise InputError(
            f"An example needs constants (K, H, W) of its frames' size, {tuple(clip.shape[2:])}; "
            f"got {tuple(constants.shape)}."
        )
    return constants


def _padded(clips: list[Tensor]) -> Tensor:
    is_mixed = len({clip.dtype for clip in clips}) > 1
    return pad_sequence(list(map(as_floats, clips)) if is_mixed else clips, batch_first=True)
