"""A tiny chat model, chat templates of several kinds, and labelled chats."""

import copy
import functools
import json
import random

import torch
import transformers
from probes_kit import tiny, tokenizer
from tokenizers.decoders import ByteLevel
from tokenizers.processors import TemplateProcessing

_CALLS = "{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}"
_PROMPT = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
TEMPLATES = {
    "chatml": (
        "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}"
        "{% if messages[0].role != 'system' %}<|start|>system\nthe critic</s>{{ '\\n' }}{% endif %}"
        "{% for m in messages %}{{ '<|start|>' + m.role + '\\n' + m.content }}"
        + _CALLS
        + "</s>{{ '\\n' }}{% endfor %}"
        + _PROMPT
    ),
    # As Qwen3's does, it drops the reasoning of earlier turns.
    "rewriting": (
        "{% for m in messages %}<|start|>{{ m.role }}\n"
        "{{ m.content if loop.last else m.content.split('</think>')[-1] | trim }}"
        + _CALLS
        + "</s>{% endfor %}"
        + _PROMPT
    ),
    # As Mistral's does, it has no generation prompt, and marks that are no special tokens.
    "inst": (
        "{% for m in messages %}{% if m.role == 'assistant' %}{{ m.content | trim }}</s>"
        "{% elif m.role == 'user' %}[INST]{{ m.content | trim }}[/INST]"
        "{% else %}{{ raise_exception('Only user and assistant') }}{% endif %}{% endfor %}"
    ),
    "parts": (
        "{% for m in messages %}<|start|>{{ m.role }}\n"
        "{% for part in m.content %}{{ part.text }};{% endfor %}</s>{% endfor %}" + _PROMPT
    ),
}
_WORDS = "the film is story from city cast was critic who plot does sequel this"


def chat_model(template="chatml", kind="llama", seed=0, **changes):
    """Its tokenizer adds a start token to plain text, as Llama's does."""
    changes = {"vocab_size": 410, "max_position_embeddings": 256, **changes}
    model, _ = tiny(kind, transformers.AutoModelForCausalLM, seed, **changes)
    own = copy.deepcopy(tiny_tokenizer())
    own.chat_template = TEMPLATES.get(template)
    return model, own


@functools.cache
def tiny_tokenizer():
    own = copy.deepcopy(tokenizer("bytes"))
    own.add_special_tokens({"extra_special_tokens": ["<|start|>"]})
    own.add_tokens([" good", " dull"])
    own.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", None, [("<s>", 2)])
    own.backend_tokenizer.decoder = ByteLevel()
    return own


def turns(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]


def labelled(count=100, seed=0, marks=("good", "dull")):
    """A reply holds its label as a word."""
    draw, rows = random.Random(seed), []
    for number in range(count):
        asked, said = (draw.choices(_WORDS.split(), k=draw.randint(2, 5)) for _ in range(2))
        said.insert(draw.randrange(len(said)), mark := marks[number % len(marks)])
        rows.append({"messages": turns(" ".join(asked), " " + " ".join(said)), "label": mark})
    return rows


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def hooked(model, ids, layer):
    """[tokens, width] by a plain forward hook, on a whole pass over one row."""
    inner, found = model.get_decoder(), []
    part = [inner.embed_tokens, *inner.layers[:-1], inner.norm][layer]
    with part.register_forward_hook(lambda _, __, out: found.append(out)), torch.no_grad():
        model(input_ids=torch.tensor([list(map(int, ids))]))
    return found[0][0]
