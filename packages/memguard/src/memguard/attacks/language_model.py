"""Predictions from any causal language model of transformers.

`generate` is never called: it inherits the checkpoint's repetition penalty and other settings,
which hide real extractions.

Shapes: B rows, T tokens, N wanted positions, V vocabulary.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from memguard._common.errors import InputError
from memguard.attacks.prompts import NO_LIMIT, PREFIX_LENGTHS, TARGET_TOKENS
from memguard.data.tokens import Source

Transform = Callable[[Tensor], Tensor]
# Is given the logits (N, V) of some of the wanted positions, and which those are.
Reduce = Callable[[Tensor, slice], Tensor]

# Under the size at which glibc maps fresh pages for each tensor, which costs more than the sums.
_LOGITS_AT_ONCE = 7 << 20


@contextmanager
def evaluating(model: nn.Module) -> Iterator["LanguageModel"]:
    model = unwrapped(model)
    with in_eval_mode(model):
        yield LanguageModel(model)


@contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    """Switch off dropout and NEFTune, and leave every mode and random stream as it was."""
    modes = [(module, module.training) for module in model.modules()]
    gpus = {weight.device.index for weight in model.parameters() if weight.is_cuda}
    try:
        model.eval()
        with torch.no_grad(), torch.random.fork_rng(sorted(gpus)):
            yield
    finally:
        for module, training in modes:
            # Parents come first. train(), and not the flag, also swaps hub kernels back.
            if module.training != training:
                module.train(training)
            # FSDP leaves the root gathered after a forward pass.
            if reshard := getattr(module, "reshard", None):
                reshard()


class LanguageModel:
    def __init__(self, model: Any) -> None:
        core = core_model(model)
        name = type(core).__name__
        if not hasattr(core, "get_output_embeddings") or core.get_output_embeddings() is None:
            raise _not_causal(name)
        check_causal(core.config, name)
        check_adapter(model)
        self._model = model
        self._head = core.get_output_embeddings()
        embeddings = core.get_input_embeddings().weight
        # An offloaded table has no device until accelerate's hooks move the inputs to it.
        self.device = torch.device("cpu") if embeddings.is_meta else embeddings.device
        self.vocabulary = int(embeddings.shape[0])
        self._positions_at_once = max(_LOGITS_AT_ONCE // self.vocabulary, 128)
        self.context = context_length(core.config)
        if self.context < max(PREFIX_LENGTHS) + TARGET_TOKENS:
            raise InputError(f"{name} has a context of {self.context} tokens: too few for a probe.")

        arguments = inspect.signature(type(core).forward).parameters
        self._cache_name = next((n for n in ("cache", "past_key_values") if n in arguments), None)
        # Without explicit positions, left padding would shift a row's tokens.
        self._takes_positions = "position_ids" in arguments
        self.scaling = Scaling(core.config, can_pad_left=self._takes_positions)
        self._forgets = False
        self._detect_behaviour(name, core.config)

    def check_id(self, token: int, source: Source | None) -> None:
        if token >= self.vocabulary:
            raise InputError(
                f"{source}: a token id lies outside the model's vocabulary of {self.vocabulary}. "
                "Use the tokenizer that the model was trained with."
            )

    def read(
        self,
        ids: Tensor,  # (B, T)
        mask: Tensor,  # (B, cached + T): 1 for a token, 0 for padding
        wanted: Tensor,  # (B, T): True where the next token is wanted
        reduce: Reduce,
        *,
        cache: Cache | None = None,
        keep_cache: bool = False,
    ) -> tuple[Tensor, Cache | None]:
        """What `reduce` makes of the logits at the wanted positions, in row-major order."""
        results: list[Tensor] = []

        def in_slices(values: Tensor, to_logits: Transform) -> None:
            values, size = values[wanted.to(values.device)], self._positions_at_once
            for first in range(0, len(values), size):
                part = slice(first, first + size)
                results.append(reduce(to_logits(values[part]), part).cpu())

        if (transform := self._transform) is None:
            logits, cache = self._forward(ids, mask, cache, keep_cache)
            in_slices(logits, lambda values: values)
            return torch.cat(results), cache

        def read_hidden(head: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor]:
            in_slices(inputs[0], lambda hidden: transform(head.forward(hidden)))
            # The model's own call of its head is left with no position to work on.
            return (inputs[0][:, :0],)

        with self._head.register_forward_pre_hook(read_hidden):
            _, cache = self._forward(ids, mask, cache, keep_cache)
        return torch.cat(results), cache

    def step(
        self, ids: Tensor, mask: Tensor, cache: Cache | None, reduce: Reduce
    ) -> tuple[Tensor, Cache | None]:
        """`read` at the end of rows that are padded on the left. `cache` lacks their last token."""
        if self.scaling.outdates_cache(mask):
            cache = None
        unread = ids if cache is None else ids[:, -1:]
        wanted = torch.zeros_like(unread, dtype=torch.bool)
        wanted[:, -1] = True
        return self.read(unread, mask, wanted, reduce, cache=cache, keep_cache=True)

    def tokens_at_once(self, wished: int) -> int:
        """Fewer than wished where the model must make the logits of a whole batch itself."""
        return wished if self._transform else min(wished, self._positions_at_once)

    def _forward(
        self, ids: Tensor, mask: Tensor, cache: Cache | None, keep_cache: bool
    ) -> tuple[Tensor, Cache | None]:
        mask = mask.to(self.device)
        keep_cache = keep_cache and self._cache_name is not None
        inputs: dict[str, Any] = {"input_ids": ids.to(self.device), "attention_mask": mask}
        # With a cache and no positions, Qwen-VL would add the offsets of its latest image.
        if self._takes_positions and (cache is not None or not mask[:, 0].all()):
            inputs["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        if cache is not None and self._cache_name:
            inputs[self._cache_name] = cache
            if not self._takes_positions:  # no padding, and Mamba takes no mask of the past
                del inputs["attention_mask"]
        elif keep_cache and self._forgets and self._cache_name:
            inputs[self._cache_name] = DynamicCache()  # it keeps what leaves a sliding window
        output = self._model(**inputs, use_cache=keep_cache, return_dict=True)
        kept = next((value for value in output.values() if isinstance(value, Cache)), None)
        return output["logits"], kept if keep_cache else None

    def _detect_behaviour(self, name: str, config: Any) -> None:
        """Learn from one tiny batch what the model does, rather than from its name."""
        ids = torch.tensor([[5, 6, 7], [5, 6, 8]]) % self.vocabulary
        raw: list[Tensor] = []
        with self._head.register_forward_hook(lambda _, __, output: raw.append(output.clone())):
            logits, cache = self._forward(ids, torch.ones_like(ids), None, True)
        best_tokens(logits)
        # Knowing this, logits are needed only where wanted, and can be made a slice at a time.
        self._transform = find_transform(raw[0], logits, config) if len(raw) == 1 else None
        logits = logits.float().nan_to_num(neginf=-1e4)
        earlier, last = ((logits[0, at] - logits[1, at]).abs().max() for at in (0, 2))
        if earlier > 0.1 * last + 1e-2:
            raise _not_causal(name)

        # Keys and values can be cut at any token, and a recurrent state cannot.
        layers = {type(layer) for layer in cache.layers} if type(cache) is DynamicCache else {None}
        self.can_cut_cache = layers <= {DynamicLayer, DynamicSlidingWindowLayer}
        self._forgets = self.can_cut_cache and DynamicSlidingWindowLayer in layers


class Scaling:
    """Rows of one group get the logits that each would get alone.

    LongRoPE changes the frequencies of every position once the longest row passes `switch`
    tokens. Dynamic NTK changes them with each token beyond the context. Llama 4 scales by a
    token's place in the padded row.
    """

    def __init__(self, config: Any, *, can_pad_left: bool = False) -> None:
        config = config.get_text_config()
        rope = getattr(config, "rope_parameters", None) or {}
        ropes = [rope, *(one for one in rope.values() if isinstance(one, dict))]  # by layer type
        self.switch = self._dynamic_from = sys.maxsize
        for one in ropes:
            if one.get("rope_type") == "longrope":
                self.switch = one["original_max_position_embeddings"]
            if one.get("rope_type") == "dynamic":
                self._dynamic_from = config.max_position_embeddings
        self._paddable = sys.maxsize if can_pad_left else 0
        if getattr(config, "attn_temperature_tuning", False):
            # One row's prompt and another's output must stay under it together.
            self._paddable = min(self._paddable, config.floor_scale // 2)

    def reading_group(self, length: int) -> int:
        """For rows that are padded on the right."""
        return length if length > self._dynamic_from else -(length > self.switch)

    def decoding_group(self, prompt: int, output: int) -> int:
        """For prompts that are padded on the left, unless the group is of one length."""
        if prompt + output > self._paddable or prompt <= self.switch < prompt + output:
            return prompt
        return -(prompt > self.switch)

    def outdates_cache(self, mask: Tensor) -> bool:
        """Whether the latest token has passed the switch, so that all must be read again."""
        return int(mask.sum(1).max()) - 1 == self.switch


def find_transform(raw: Tensor, logits: Tensor, config: Any) -> Transform | None:
    """Nothing, a scale or a soft cap, whichever turns `raw` into `logits`; None if none does."""
    if raw.shape != logits.shape:
        return None
    tolerance = max(4 * torch.finfo(raw.dtype).eps, 1e-5)
    logits = logits.to(raw.device).float()
    scale = float((raw.float() * logits).sum() / raw.float().square().sum())
    candidates: list[Transform] = [
        partial(_capped, cap=cap)
        for name, cap in config.get_text_config().to_dict().items()
        if "soft" in name and "cap" in name and "attn" not in name and cap
    ]
    candidates += [lambda values: values, lambda values: values * scale]
    errors = [float((candidate(raw).float() - logits).abs().max()) for candidate in candidates]
    best = min(range(len(errors)), key=errors.__getitem__)
    is_close = errors[best] <= tolerance * float(raw.abs().max()) * max(scale, 1)
    return candidates[best] if is_close and logits.isfinite().all() else None


def _capped(values: Tensor, cap: float) -> Tensor:
    return torch.tanh(values / cap) * cap


def best_tokens(logits: Tensor, _: slice | None = None) -> Tensor:
    """(N, V) -> (N,): greedy decoding, as a `Reduce`."""
    if logits.device.type == "cpu" and logits.dtype == torch.float32:
        tokens = torch.from_numpy(logits.detach().numpy().argmax(-1))  # several times faster
    else:
        tokens = logits.argmax(-1)
    if not logits.gather(-1, tokens[..., None]).isfinite().all():
        raise InputError(
            "The model's logits are not finite, so nothing can be measured. The weights have "
            "diverged, or overflow in this precision: try --dtype float32 or another checkpoint."
        )
    return tokens


def log_probs(logits: Tensor) -> Tensor:
    return logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))


def unwrapped(model: nn.Module) -> Any:
    """The model without DDP or torch.compile around it. An adapter stays on."""
    while True:
        if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
            model = model.module
        elif hasattr(model, "_orig_mod"):
            model = model.get_submodule("_orig_mod")
        else:
            return model


def core_model(model: Any) -> Any:
    """The transformers model inside PEFT's wrapper, if there is one."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def context_length(config: Any) -> int:
    config = config.get_text_config()
    for name in ("max_position_embeddings", "n_positions", "max_seq_len"):
        if (length := getattr(config, name, None)) and length > 0:
            return int(length)
    return NO_LIMIT


def check_adapter(model: Any) -> None:
    if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
        raise InputError("Prompt-tuning adapters are not supported. LoRA and its kin are.")


def check_causal(config: Any, name: str) -> None:
    """AutoModelForCausalLM loads BERT without complaint, and it would score zero."""
    is_encoder = config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(
        config, "is_decoder", False
    )
    if is_encoder or getattr(config, "is_encoder_decoder", False):
        raise _not_causal(f"{name} ({config.model_type})")


def _not_causal(name: str) -> InputError:
    return InputError(
        f"{name} is not a causal language model: memguard cannot probe an encoder-only, "
        "encoder-decoder or headless one. Give a decoder-only model (AutoModelForCausalLM)."
    )
