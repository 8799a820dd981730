"""Examples to batches, in this process or in workers."""

import io
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from psvit._common.errors import InputError
from psvit.data.framing import as_floats

Examples = Callable[[int], Tensor | Mapping[str, Tensor]]
Order = tuple[int, Sequence[int]]  # which kind of examples, and their numbers
_MOST_SHARED = 32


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


class _Batches(Dataset[Any]):
    def __init__(self, examples: Sequence[Examples]) -> None:
        self._examples = examples

    def __getstate__(self) -> bytes:
        _Pickler(file := io.BytesIO()).dump(self._examples)
        return file.getvalue()

    def __setstate__(self, state: bytes) -> None:
        self._examples = pickle.loads(state)

    def __getitem__(self, order: Order) -> dict[str, Tensor] | InputError:
        try:
            return _collated([self._examples[order[0]](number) for number in order[1]])
        except InputError as error:
            return error  # raised, it would come back from a worker wrapped in a traceback


def _collated(examples: Sequence[Tensor | Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """Shorter examples are padded at the end, which no earlier frame can see, and masked there."""
    items = [item if isinstance(item, Mapping) else {"frames": item} for item in examples]
    clips = [torch.as_tensor(item["frames"]) for item in items]
    masks = [
        torch.as_tensor(item.get("loss_mask", torch.ones(len(clip))))
        for item, clip in zip(items, clips, strict=True)
    ]
    for clip, mask in zip(clips, masks, strict=True):
        if (
            clip.ndim != 4
            or len(clip) < 2
            or clip.shape[1:] != clips[0].shape[1:]
            or mask.shape != clip.shape[:1]
        ):
            raise InputError(
                "An example needs frames (T, C, H, W) of one size, with T of 2 or more, and any "
                f"loss_mask as (T,); got {tuple(clip.shape)} and {tuple(mask.shape)}."
            )
    if not any("loss_mask" in item for item in items):
        for mask in masks:
            # One frame shows no motion, so the first prediction is a guess that only adds noise.
            mask[1] = len(mask) == 2
    pad = torch.nn.utils.rnn.pad_sequence
    batch = {
        "frames": pad(_of_one_type(clips), batch_first=True),
        "loss_mask": pad([mask.float() for mask in masks], batch_first=True),
    }
    if any("shown" in item for item in items):
        shown = [torch.as_tensor(item.get("shown", item["frames"])) for item in items]
        if [x.shape for x in shown] != [clip.shape for clip in clips]:
            raise InputError("An example's shown frames must have the shape of its frames.")
        batch["shown"] = pad(_of_one_type(shown), batch_first=True)
    return batch


def _of_one_type(clips: list[Tensor]) -> list[Tensor]:
    return clips if len({clip.dtype for clip in clips}) == 1 else list(map(as_floats, clips))


def batches(
    examples: Sequence[Examples], orders: Iterable[Order], workers: int, device: torch.device
) -> Iterator[dict[str, Tensor]]:
    loader = DataLoader(
        _Batches(examples),
        batch_size=None,
        sampler=orders,
        num_workers=workers,
        pin_memory=device.type == "cuda",
        generator=torch.Generator(),
    )
    for batch in loader:
        if isinstance(batch, InputError):
            raise batch
        yield batch
