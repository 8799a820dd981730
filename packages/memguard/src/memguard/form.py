"""The form in which a model ships. The command line imports this, so it needs no torch."""

from dataclasses import dataclass
from typing import Literal, get_args

from memguard._common.errors import InputError

Quantize = Literal["nf4", "int8"]
DeviceMap = Literal["auto", "balanced", "sequential"]


@dataclass(frozen=True, kw_only=True)
class Form:
    """How `load_model` puts a model together. An invalid value raises `InputError`.

    Attributes:
        quantize: Quantise the linear layers with bitsandbytes, after any merge.
        merge: Fold the adapter into its base's weights.
        adapter_base: The model to put the adapter on, in place of the one that it names.
        device_map: Spread the layers over the GPUs, then the CPU, then the disk.
        max_memory: The most for each device, such as {0: "20GiB", "cpu": "60GiB"}.
    """

    quantize: Quantize | None = None
    merge: bool = False
    adapter_base: str | None = None
    device_map: DeviceMap | None = None
    max_memory: dict[int | str, int | str] | None = None

    def __post_init__(self) -> None:
        for name, choices in (("quantize", Quantize), ("device_map", DeviceMap)):
            if getattr(self, name) not in (None, *get_args(choices)):
                raise InputError(f"{name} must be one of {', '.join(get_args(choices))}.")
        if self.max_memory and not self.device_map:
            raise InputError("--max-memory needs --device-map.")
