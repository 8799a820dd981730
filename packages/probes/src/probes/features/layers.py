"""Reading and editing a running model's residual stream, with hooks that leave nothing behind.

Layer n is what block n is given, and so holds every edit that other hooks made before. The last
layer is the model's output, after any final norm. That is the numbering of `hidden_states`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedModel

from probes._common.errors import InputError

# Their blocks are given time first, or two streams.
_OTHER_LAYOUTS = ("xlnet", "reformer")
# Whether the pass that is running is one of `read`'s, which a watch on the same model must ignore.
is_reading = ContextVar("is_reading", default=False)


class _Enough(Exception):
    """Ends a forward pass."""


class Layers:
    """`model` may have a head, an adapter or any other wrapper."""

    def __init__(self, model: Any, depth: int, name: str) -> None:
        self._model, self._depth, self._name = model, depth, name
        self.stack = inner = backbone(model)  # the innermost model that holds the blocks
        path = blocks_path(inner, depth)
        self.are_reachable = path is not None and inner.config.model_type not in _OTHER_LAYOUTS
        if path is not None:
            self._blocks = inner.get_submodule(path)
            parent = inner.get_submodule(path.rpartition(".")[0])
            self.stack = parent if isinstance(parent, PreTrainedModel) else inner

    def hook(
        self, layer: int, change: Callable[[Tensor], Tensor | None], *, first: bool = False
    ) -> RemovableHandle:
        """Have `change` see the layer in every pass, and replace it if it returns a tensor.

        It comes after the hooks that are there, or with `first` before them.
        """
        if not self.are_reachable:
            raise InputError(f"The layers of {self._name} cannot be reached one by one.")

        def before(_: Any, given: tuple[Any, ...], named: dict[str, Any]) -> Any:
            state = change(given[0] if given else named["hidden_states"])
            if state is None:
                return None
            if given:
                return (state, *given[1:]), named
            return given, named | {"hidden_states": state}

        def after(_: Any, __: Any, out: Any) -> Any:
            if (state := change(out[0])) is None:
                return None
            if isinstance(out, tuple):
                return state, *out[1:]
            out.last_hidden_state = state
            return out

        if layer < self._depth:
            handle: RemovableHandle = self._blocks[layer].register_forward_pre_hook(
                before, prepend=first, with_kwargs=True
            )
        else:
            handle = self.stack.register_forward_hook(after, prepend=first)
        return handle

    def read(self, layers: Sequence[int], inputs: Mapping[str, Any], width: int) -> list[Tensor]:
        """Run the model as far as the deepest of `layers`, and return them."""
        before = is_reading.set(True)
        try:
            return self._read(layers, inputs, width)
        finally:
            is_reading.reset(before)

    def _read(self, layers: Sequence[int], inputs: Mapping[str, Any], width: int) -> list[Tensor]:
        rows, tokens = inputs["input_ids"].shape
        if self.are_reachable:
            found = self._read_by_hooks(layers, inputs)
            states = [self._own_tokens(found[n], tokens) for n in layers if n in found]
            if [state.shape for state in states] == [(rows, tokens, width)] * len(layers):
                return states
            self.are_reachable = False
        every = self._model(**inputs, output_hidden_states=True, return_dict=True).hidden_states
        return [self._own_tokens(every[layer], tokens) for layer in layers]

    def _read_by_hooks(self, layers: Sequence[int], inputs: Mapping[str, Any]) -> dict[int, Tensor]:
        found: dict[int, Tensor] = {}

        def keep(layer: int, state: Tensor) -> None:
            is_last = layer == max(layers)
            found[layer] = state if is_last else state.clone()  # a block may write into its input
            if is_last:
                raise _Enough

        with ExitStack() as hooks, suppress(_Enough):
            for layer in layers:
                hooks.enter_context(self.hook(layer, partial(keep, layer)))
            self._model(**inputs)
        return found

    def _own_tokens(self, state: Tensor, count: int) -> Tensor:
        """Prompt tuning puts tokens of its own first. Reformer and Longformer pad at the end."""
        return state[:, -count:] if learns_a_prompt(self._model) else state[:, :count]


def backbone(model: nn.Module) -> Any:
    """The transformer without its head and wrappers. It holds any adapter's layers."""
    inner = next((part for part in model.modules() if isinstance(part, PreTrainedModel)), None)
    if inner is None:
        raise InputError(f"A {type(model).__name__} holds no Hugging Face transformer.")
    return inner if inner.base_model is inner else backbone(inner.base_model)


def blocks_path(model: nn.Module, depth: int) -> str | None:
    """Where the model keeps its list of blocks, if that is plain to see."""
    paths = [
        path
        for path, part in model.named_modules()
        if isinstance(part, nn.ModuleList) and len(part) == depth and path.count(".") < 2
    ]
    return paths[0] if len(paths) == 1 else None


def learns_a_prompt(model: Any) -> bool:
    return any(own.is_prompt_learning for own in getattr(model, "peft_config", {}).values())


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Without dropout for a while. Each part then has the mode that it had."""
    training = [part for part in model.modules() if part.training]
    for part in training:
        part.training = False
    try:
        yield
    finally:
        for part in training:
            part.training = True
