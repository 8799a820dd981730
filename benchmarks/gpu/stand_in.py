"""A stand-in for a GPU, which computes on the CPU and refuses what a real one would.

    with stand_in("cuda"):
        torch.ones(2, device="cuda") + torch.arange(2)  # raises DeviceFault

It answers to `cuda`, or to `mps`, which has no float64. So our code, transformers and accelerate
take their branches for that device, which a `privateuseone` backend would leave untried. A tensor
is an ordinary one whose storage bears a mark, and a function mode checks each call's arguments.
It runs no GPU kernel, and cannot see inside TorchScript or `torch.compile`.
"""

import contextlib
import os
import sys
import threading
from unittest import mock

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch._C import _functorch
from torch.overrides import TorchFunctionMode

CPU, _Generator = torch.device("cpu"), torch.Generator


def _names(text):
    return frozenset(text.split())


# These take tensors from both sides. The result lies where the first argument does.
_MIXING = _names("""copy_ _foreach_copy_ expand_as view_as reshape_as tensor_split broadcast_tensors
    is_same_size result_type _has_compatible_shallow_copy_type backward grad __deepcopy__""")
_INDEXING = _names("__getitem__ __setitem__ index_put index_put_")
_CONVERTING = _names("tensor as_tensor asarray new_tensor")
# Most operations take a CPU tensor with no axes as a number. These do not.
_NO_SCALARS = _names("stack hstack vstack clamp clamp_ clip isin searchsorted bucketize")
_RANDOM = _names("""rand randn randint randperm rand_like randn_like randint_like normal normal_
    uniform_ random_ exponential_ bernoulli bernoulli_ multinomial dropout""")
# CUDA's autocast, which differs from the CPU's: a sum or a norm comes back in float32.
HALVED = _names("""linear matmul mm mv bmm addmm baddbmm einsum conv1d conv2d conv3d
    conv_transpose1d conv_transpose2d conv_transpose3d scaled_dot_product_attention""")
WIDENED = _names("""exp expm1 log log2 log10 log1p pow reciprocal rsqrt softplus softmax log_softmax
    logsumexp sum prod cumsum cumprod norm layer_norm group_norm cdist cosine_similarity nll_loss
    mse_loss l1_loss kl_div binary_cross_entropy_with_logits""")
_ALIASES = {"__matmul__": "matmul", "__pow__": "pow", "cross_entropy": "nll_loss"}


class DeviceFault(BaseException):
    """No `Exception`, so that a fallback for some other error cannot hide it."""


class Generator(_Generator):
    """The device's draws differ from the CPU's for the same seed, as a real one's do."""

    def __new__(cls, device="cpu"):
        if torch.device(device).type == "cpu":
            return _Generator()
        made = super().__new__(cls)
        made.place = torch.device(torch.device(device).type, 0)
        return made

    @property
    def device(self):
        return self.place

    def manual_seed(self, seed):
        return super().manual_seed(seed ^ 0x5EED)


class _Event:
    """Nothing is asynchronous here."""

    __init__ = record = synchronize = lambda *_, **__: None


class StandIn(TorchFunctionMode):
    """`made` counts the bytes put on the device, and `autocast` the products in half precision."""

    def __init__(self, kind):
        super().__init__()
        self.device, self.generator = torch.device(kind, 0), Generator(kind)
        self.made, self.autocast, self._process = 0, 0, os.getpid()
        # Where a tensor lies that no call has returned. Autograd's own lie where its loss does.
        self.unmarked = CPU

    def place(self, tensor):
        return getattr(_storage(tensor), "place", self.unmarked)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            return self._attribute(function, args[0])
        if name == "__set__":
            return function(*args)
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._to(name, *args, **kwargs)
        kwargs.pop("pin_memory", None)
        tensors = list(_tensors((args, kwargs)))
        places = [self.place(tensor) for tensor in tensors]
        place = self.device if self.device in places else CPU
        if name in _MIXING | _INDEXING | _CONVERTING or name.startswith("new_"):
            place = places[0] if places else CPU
        elif place != CPU and CPU in places:
            _check_mixture(name, tensors, places)
        if name in _INDEXING:
            self._check_indexing(name, *args[:3])
        if kwargs.get("device") is not None and name != "_parse_to":
            place, kwargs["device"] = self._resolved(kwargs["device"])
        if place != CPU and name in ("numpy", "__array__"):
            raise DeviceFault(f"A tensor on {place} must go to the CPU before it goes to NumPy.")
        if (generator := kwargs.get("generator")) and generator.device.type != place.type:
            raise DeviceFault(f"{name} on {place} was given a generator of {generator.device}.")
        if place == self.device:
            result = self._run(function, _ALIASES.get(name, name), args, kwargs)
        else:
            result = function(*args, **kwargs)
        if name == "grad":
            for gradient, leaf in zip(result, _tensors(args[1]), strict=False):
                self._marked(gradient, self.place(leaf))
        if name in _CONVERTING and (place != CPU or places) and self.place(result) != place:
            result = result.clone()  # it may share its memory with an array, or with its source
        return self._marked(result, place)

    def _attribute(self, getter, tensor):
        name, place = getattr(getter.__self__, "__name__", ""), self.place(tensor)
        if place == CPU or name not in ("device", "is_cpu", f"is_{place.type}"):
            return self._marked(getter(tensor), place)
        return place if name == "device" else name != "is_cpu"

    def _to(self, name, tensor, *args, copy=False, **kwargs):
        place = source = self.place(tensor)
        if name in ("cpu", "cuda"):
            device, dtype = name, None
        elif args and isinstance(args[0], Tensor):
            device, dtype = self.place(args[0]), args[0].dtype
        else:
            device, dtype = torch._C._nn._parse_to(*args, **kwargs)[:2]
        if device is not None:
            place, device = self._resolved(device)
        layout = kwargs.get("memory_format", torch.preserve_format)
        moved = tensor.to(device, dtype, copy=copy or place != source, memory_format=layout)
        return self._marked(moved, place)

    def _resolved(self, device):
        """Where a tensor is said to lie, and where it does."""
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        return (self.device, CPU) if device.type == self.device.type else (CPU, device)

    def _check_indexing(self, name, tensor, index, value=None):
        """An index may lie on the CPU. So may what is written, if it is a number or has a slice."""
        place, parts = self.place(tensor), index if isinstance(index, tuple) else (index,)
        arrays = [part for part in _tensors(index) if part.ndim]
        if place == CPU and any(self.place(array) != CPU for array in arrays):
            raise DeviceFault(f"A tensor on the CPU was indexed by one on {self.device}.")
        is_scattered = arrays or any(_is_array(part) for part in parts)
        if is_scattered and isinstance(value, Tensor) and value.ndim and self.place(value) != place:
            raise DeviceFault(f"{name} on {place} was given values on {self.place(value)}.")

    def _run(self, function, name, args, kwargs):
        kind = self.device.type
        if name in HALVED | WIDENED and torch.is_autocast_enabled(kind):
            self.autocast += name in HALVED
            dtype = torch.get_autocast_dtype(kind) if name in HALVED else torch.float32
            args, kwargs = _cast(args, dtype), {k: _cast(x, dtype) for k, x in kwargs.items()}
        if name not in _RANDOM or kwargs.get("generator"):
            return function(*args, **kwargs)
        with torch.random.fork_rng([]):
            torch.set_rng_state(self.generator.get_state())
            result = function(*args, **kwargs)
            self.generator.set_state(torch.get_rng_state())
        return result

    def _marked(self, result, place):
        for tensor in _tensors(result):
            if (storage := _storage(tensor)) is None:
                continue
            if not hasattr(storage, "place"):
                storage.place = place
                self.made += storage.nbytes() * (place != CPU)
            if storage.place.type == "mps" and tensor.dtype in (torch.float64, torch.complex128):
                raise DeviceFault(f"{storage.place} has no {tensor.dtype}.")
            if storage.place != CPU and os.getpid() != self._process:
                raise DeviceFault(f"A forked process cannot use {storage.place}.")
        return result


def _check_mixture(name, tensors, places):
    on_cpu = [tensor for tensor, place in zip(tensors, places, strict=True) if place == CPU]
    is_in_place = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
    is_written = is_in_place and places[0] == CPU
    if is_written or name in _NO_SCALARS or any(tensor.ndim for tensor in on_cpu):
        given = (f"{tuple(x.shape)} on {place}" for x, place in zip(tensors, places, strict=True))
        raise DeviceFault(f"{name} was given tensors on two devices: {', '.join(given)}.")


def _is_array(part):
    return isinstance(part, list) or getattr(part, "ndim", 0) > 0


def _storage(tensor):
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    is_plain = tensor.layout == torch.strided and not tensor.is_meta
    return tensor.untyped_storage() if is_plain else None


def _tensors(value):
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _tensors(part)


def _cast(value, dtype):
    if type(value) in (tuple, list):
        return type(value)(_cast(part, dtype) for part in value)
    is_float = isinstance(value, Tensor) and value.is_floating_point()
    return value.to(dtype) if is_float and value.dtype != torch.float64 else value


@contextlib.contextmanager
def stand_in(kind="cuda"):
    """Within this, `kind` is the one GPU that there is. Yields the `StandIn`."""
    mode = StandIn(kind)
    with contextlib.ExitStack() as stack:
        stack.callback(_forget_devices)
        # Or `auto` would run whole jobs in Triton's interpreter.
        stack.enter_context(mock.patch.dict(os.environ, TRITON_INTERPRET="0"))
        for owner, replacements in _replacements(mode):
            stack.enter_context(mock.patch.multiple(owner, **replacements))
        _forget_devices()
        yield stack.enter_context(mode)


def _replacements(mode):
    """Pairs of a module or class, and what to replace in it."""
    kind, generator, bare = mode.device.type, mode.generator, torch.device(mode.device.type)
    backward, run, load = torch.autograd._engine_run_backward, threading.Thread.run, torch.jit.load

    def run_backward(outputs, *args, **kwargs):
        """torch has left the mode by now, but hooks and custom functions are to be checked too."""
        with mock.patch.object(mode, "unmarked", mode.place(outputs[0])), mode:
            return backward(outputs, *args, **kwargs)

    def run_thread(thread):
        with mode:
            run(thread)

    def load_script(path, map_location):
        script = load(path, CPU)
        module = torch.nn.Module()
        module.forward = lambda x, **options: script(x.cpu(), **options).to(map_location)
        return module

    device = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "synchronize": lambda device=None: None,
        "empty_cache": lambda: None,
        "manual_seed": generator.manual_seed,
        "get_rng_state": lambda *_: generator.get_state(),
        "set_rng_state": lambda state, *_: generator.set_state(state),
    }
    if kind == "cuda":
        yield torch.cuda.random, {name: device[name] for name in ("get_rng_state", "set_rng_state")}
        device |= {
            "manual_seed_all": generator.manual_seed,
            "current_device": lambda: 0,
            "set_device": lambda _: None,
            "is_bf16_supported": lambda including_emulation=True: True,
            "get_device_capability": lambda device=None: (7, 5),  # too old for the Triton kernels
            "is_current_stream_capturing": lambda: False,
            "reset_peak_memory_stats": lambda *_: setattr(mode, "made", 0),
            "max_memory_allocated": lambda *_: mode.made,
        }
    else:
        answers = dict.fromkeys(["is_available", "is_built", "is_macos_or_newer"], lambda *_: True)
        yield torch.backends.mps, answers
        yield torch.cuda, {"is_available": lambda: False}
    yield getattr(torch, kind), device
    # accelerate asks only which it is. What asks whether it is available wants streams or pinning.
    which = {"current_accelerator": lambda check_available=False: None if check_available else bare}
    yield torch.accelerator, which | {"is_available": lambda: False}
    yield torch, {"Generator": Generator, "Event": _Event}
    # It would compare a device that was read inside a call with one that was read outside.
    yield torch.utils.checkpoint, {"_allowed_determinism_checks_to_fns": {"default": Tensor.size}}
    yield torch.autograd, {"_engine_run_backward": run_backward}
    yield torch.jit, {"load": load_script}
    yield threading.Thread, {"run": run_thread}


def _forget_devices():
    """transformers and accelerate remember which devices there are."""
    for name in ("transformers.utils.import_utils", "accelerate.utils.imports"):
        for function in vars(sys.modules.get(name, os)).values():
            if "torch" in getattr(function, "__name__", "") and hasattr(function, "cache_clear"):
                function.cache_clear()
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
