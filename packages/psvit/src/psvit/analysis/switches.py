"""Changes to a model's activations, each of which lasts as long as its `with` block."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn

from psvit.model.layers import Attention, FeedForward
from psvit.model.network import PSViT, traced_names


def attentions(model: PSViT) -> dict[str, Attention]:
    """By their names in a trace."""
    return {name: part for part, name in traced_names(model).items() if isinstance(part, Attention)}


@contextmanager
def head_off(model: PSViT, attention: str, head: int) -> Iterator[None]:
    """The head adds nothing to any token."""
    width = model.config.head_dim

    def silenced(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        attended = inputs[0].clone()
        attended[..., head * width : (head + 1) * width] = 0
        return attended

    with attentions(model)[attention].proj.register_forward_pre_hook(silenced):
        yield


@contextmanager
def registers_off(model: PSViT) -> Iterator[None]:
    """Nothing is written to the registers, so they carry nothing of the clip."""

    def unwritten(_: nn.Module, inputs: object, change: Tensor) -> Tensor:
        change = change.clone()
        change[:, :, change.shape[2] - model.config.registers :] = 0
        return change

    with ExitStack() as stack:
        for part in model.modules():
            if isinstance(part, Attention | FeedForward):
                stack.enter_context(part.register_forward_hook(unwritten))
        yield


@contextmanager
def pushed(model: PSViT, layer: str, push: Tensor) -> Iterator[None]:
    """Add each clip's row of (B, width) to all of its patches, as they leave a layer."""

    def moved(_: nn.Module, inputs: object, tokens: Tensor) -> Tensor:
        tokens = tokens.clone()
        tokens[:, :, : tokens.shape[2] - model.config.registers] += push[:, None, None].to(tokens)
        return tokens

    with model.get_submodule(layer).register_forward_hook(moved):
        yield
