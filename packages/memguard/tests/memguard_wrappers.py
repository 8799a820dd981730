"""Tiny multimodal models, whose text side is what people fine-tune."""

import torch
import transformers
from memguard_kit import VOCABULARY

_TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 192,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": None,
}
_VISION = {"hidden_size": 16, "intermediate_size": 16}
_QWEN_VISION = _VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 64}
_LAYERED_VISION = _VISION | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
LLAMA_4_TEXT = {
    "intermediate_size_mlp": 64,
    "head_dim": 16,
    "num_local_experts": 2,
    "no_rope_layers": [1, 0],
}
_SIDES = {
    "qwen3_5": (
        {
            "layer_types": ["linear_attention", "full_attention"],
            "linear_key_head_dim": 8,
            "linear_value_head_dim": 8,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 2,
            "rope_parameters": _MROPE | {"partial_rotary_factor": 1.0},
            "partial_rotary_factor": 1.0,
        },
        _QWEN_VISION,
    ),
    "llama4": (
        LLAMA_4_TEXT,
        _LAYERED_VISION
        | {"projector_input_dim": 16, "projector_output_dim": 16, "vision_output_dim": 16},
    ),
    "mistral3": ({"model_type": "mistral"}, _LAYERED_VISION | {"model_type": "pixtral"}),
    "qwen3_vl": ({"rope_parameters": _MROPE}, _QWEN_VISION | {"deepstack_visual_indexes": [0]}),
    "gemma3": ({"sliding_window": 24}, _LAYERED_VISION | {"patch_size": 14}),
}
WRAPPERS = list(_SIDES)


def make_wrapper(architecture):
    torch.manual_seed(0)
    text, vision = _SIDES[architecture]
    config = transformers.AutoConfig.for_model(
        architecture, text_config=_TEXT | text, vision_config=dict(vision)
    )
    return transformers.AutoModelForImageTextToText.from_config(config).eval()
