"""Which rows can share a batch, in models that scale attention by the length of a batch."""

import sys
from typing import Any

from torch import Tensor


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
