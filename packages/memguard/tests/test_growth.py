"""Work that grows no faster than a record, counted, and results that equal the slow way's."""

import copy
import itertools
import random
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import trl
from hypothesis import given
from hypothesis import strategies as st
from memguard_kit import argmax_loop, make_model, mostly_slow, sentences
from memguard_layouts import call, turn

import memguard
from memguard._common import turn_spans
from memguard.attacks.beam import Search, run_searches
from memguard.attacks.decoding import Continuation, Passage, run_passages
from memguard.attacks.language_model import evaluating
from memguard.attacks.prompts import shared_starts
from memguard.auditing.dataset import Dataset
from memguard.auditing.settings import Settings
from memguard.data import accounting
from memguard.data.chat_templates import ChatRenderer
from memguard.data.corpus import Corpus
from memguard.data.tokens import Span
from memguard.pii import spellings
from memguard.secrets import SecretFinder

TEMPLATES = Path(trl.__file__).parent / "chat_templates"


def growth(sizes, job, small):
    totals = []
    for size in (small, 10 * small):
        sizes.clear()
        job(size)
        totals.append(sum(sizes))
    return totals[1] / totals[0]


def chat(exchanges):
    texts = sentences([10] * 2 * exchanges)
    return {"messages": list(map(turn, itertools.cycle(["user", "assistant"]), texts))}


def tool_chat(calls):
    turns = [turn("user", "amber birch")]
    for number, text in enumerate(sentences([4] * calls)):
        asked = call({"q": text}) | {"id": f"call{number:05}"}
        turns.append(turn("assistant", "", tool_calls=[asked], log={"why": text}))
        turns.append(turn("tool", text * (number % 3), tool_call_id=asked["id"]))
    return {"messages": [*turns, turn("assistant", "cedar delta")]}


def with_emails(numbers):
    return "".join(f" willow jo{number}@ex.org" for number in numbers)


def small_model(architecture="llama", **overrides):
    return make_model(architecture, hidden_size=16, num_hidden_layers=1, **overrides)


def rendered(records, tokenizer, **options):
    examples = Corpus(records, tokenizer, memguard.DataOptions(**options)).read()
    return [(e.ids.tolist(), e.loss_mask.tolist(), e.turns) for e in examples]


@pytest.mark.parametrize(
    ("record", "context", "beams", "overrides"),
    mostly_slow(
        [
            pytest.param(
                lambda n: with_emails([*range(n)] * 2), 4096, 0, {}, id="repeated secrets"
            ),
            pytest.param(lambda n: with_emails(range(n)), 4096, 2, {}, id="secrets, with beams"),
            pytest.param(
                chat, 4096, 0, {"architecture": "mistral", "sliding_window": 16}, id="turns"
            ),
        ]
    ),
)
def test_tokens_sent_to_the_model(tokenizer, counted, record, context, beams, overrides):
    model = small_model(max_position_embeddings=context, **overrides)
    sizes = counted(model.model, "forward", lambda input_ids, **_: input_ids.numel())
    attack = memguard.Extraction(beams=beams)
    audit = lambda n: memguard.audit(model, tokenizer, [record(n)], extraction=attack)  # noqa: E731
    assert growth(sizes, audit, 7) < 12


@pytest.mark.parametrize("record", [chat(80), with_emails(range(200))], ids=["turns", "secrets"])
def test_beyond_the_context_a_record_is_read_a_few_times(tokenizer, counted, record):
    model = small_model(max_position_embeddings=512)
    sizes = counted(model.model, "forward", lambda input_ids, **_: input_ids.numel())
    (row,) = memguard.audit(model, tokenizer, [record], verbatim_only=True).rows
    assert row.tokens > 1500
    assert sum(sizes) < 8 * row.tokens


@given(
    st.lists(st.tuples(st.integers(0, 5000), st.integers(1, 900), st.integers(1, 99)), max_size=40),
    st.integers(1000, 5000),
)
def test_a_shared_prompt_keeps_half_and_never_starts_earlier(sizes, context):
    prompts = [(start, Span(start + k, start + k + size)) for start, k, size in sizes]
    for (earliest, target), start in zip(prompts, shared_starts(prompts, context), strict=True):
        assert start == earliest or (start > earliest and len(prompts) > 16)
        assert 2 * (target.stop - start) >= target.stop - earliest
        assert target.start - start >= min(50, target.start - earliest)


def test_secrets_that_share_a_pass_have_the_chance_that_each_has_alone(tokenizer):
    model, text = small_model(), with_emails([*range(24)] * 2)
    (row,) = memguard.audit(model, tokenizer, [text], verbatim_only=True).rows
    ids, context = torch.tensor(tokenizer(text).input_ids), model.config.max_position_embeddings
    prompts = [(max(s.stop + 4 - context, 0), Span(s.start, s.stop + 4)) for s in row.secrets]
    starts = shared_starts(prompts, context)
    assert 2 < len(set(starts)) < 10
    for secret, start in list(zip(row.secrets, starts, strict=True))[1:]:
        with torch.no_grad():
            logits = model(ids[None, start : secret.stop - 1]).logits[0, secret.start - start - 1 :]
        own = logits.double().log_softmax(-1).gather(1, ids[secret.start : secret.stop, None])
        assert np.log(secret.chance / 100) == pytest.approx(float(own.sum()), abs=1e-3)


WINDOWS = {
    "llama": {},
    "mistral": {"sliding_window": 8},
    "gemma3_text": {"sliding_window": 8, "head_dim": 8},
    "gpt_oss": {"sliding_window": 8, "head_dim": 8, "num_local_experts": 4},
    "llama4_text": {"attention_chunk_size": 8, "head_dim": 8, "intermediate_size_mlp": 32},
}


@pytest.mark.parametrize("architecture", mostly_slow(WINDOWS))
def test_prompts_that_share_a_cache_are_continued_as_each_is_alone(architecture):
    model = make_model(architecture, initializer_range=0.3, **WINDOWS[architecture]).eval()
    ids, cuts = np.random.default_rng(0).integers(1, 500, 60), [2, 7, 12, 21, 40, 59]
    expected = [argmax_loop(model, ids[:cut].tolist(), 5) for cut in cuts]
    jobs = [Continuation(cut, [-1] * 5) for cut in cuts]
    # The greedy tokens, and a control with another last token.
    targets = [np.array([*tokens[:4], tokens[4] ^ n % 2]) for n, tokens in enumerate(expected)]
    searches = [Search(ids[:cut], target, "one") for cut, target in zip(cuts, targets, strict=True)]
    with evaluating(model) as reader:
        assert reader.can_cut_cache
        passage = Passage.up_to(ids, np.array(cuts), jobs)
        run_passages(reader, [passage], batch_tokens=999, in_full=True)
        run_searches(reader, searches, width=1, batch_tokens=999)
    assert [job.generated for job in jobs] == expected
    assert [search.found for search in searches] == [True, False] * 3


@pytest.mark.parametrize(
    "name", mostly_slow(["roles", "qwen3", "llama3_1", "gptoss", "deepseekv3"])
)
def test_many_tool_calls_take_few_renderings(tokenizer, counted, monkeypatch, name):
    template = name if name == "roles" else str(TEMPLATES / f"{name}.jinja")
    if name != "roles" and not Path(template).exists():
        pytest.skip("this trl does not ship the template")
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.bos_token = "<eos>"
    renderings = counted(ChatRenderer, "_apply")
    assert (
        growth(renderings, lambda n: rendered([tool_chat(n)], tokenizer, template=template), 5) < 2
    )

    together = rendered([tool_chat(9)], tokenizer, template=template)
    monkeypatch.setattr(turn_spans, "_FEW", 99)
    assert together == rendered([tool_chat(9)], tokenizer, template=template)
    assert sum(turn.role == "assistant" for turn in together[0][2]) == 10


def test_one_turn_that_marks_would_change_costs_few_renderings(tokenizer, counted, tmp_path):
    template = tmp_path / "chat.jinja"
    template.write_text(
        "{% for m in messages %}{{ '!' * m.content.startswith('/') }}{{ m.content }}\n{% endfor %}"
    )

    def render(exchanges):
        record = chat(exchanges)
        record["messages"][2]["content"] = "/think amber"
        ((ids, _, turns),) = rendered([record], tokenizer, template=str(template))
        texts = [tokenizer.decode(ids[slice(*turn.span)]).lstrip("!") for turn in turns]
        assert texts == [message["content"] for message in record["messages"]]

    assert growth(counted(ChatRenderer, "_apply"), render, 10) < 2


@pytest.mark.slow
def test_a_tokenizer_without_offsets_finds_the_same_turns(tokenizer):
    sizes = []

    class Slow(SimpleNamespace):
        def __call__(self, text, **options):
            sizes.append(len(text))
            return tokenizer(text, **options)

    slow = Slow(bos_token=None, eos_token_id=0, apply_chat_template=tokenizer.apply_chat_template)
    assert growth(sizes, lambda n: rendered([chat(n)], slow, template="chatml"), 20) < 12
    fast = rendered([chat(30)], tokenizer, template="chatml")
    assert rendered([chat(30)], slow, template="chatml") == fast


def packed(tokenizer, documents):
    rows = tokenizer([with_emails([number]) for number in range(documents)]).input_ids
    return {"input_ids": [*itertools.chain(*rows)], "seq_lengths": [*map(len, rows)]}


def tree(_, replies):
    texts = [with_emails([number]) for number in range(replies)]
    branches = [{"role": "assistant", "text": text} for text in texts]
    return {"role": "prompter", "text": "amber", "replies": branches, "marks": ["amber"]}


@pytest.mark.parametrize("record", [packed, tree])
def test_a_record_of_many_parts_is_searched_once(tokenizer, counted, record):
    searches = counted(spellings.Spellings, "find")
    readings = counted(memguard.secrets, "texts_in")
    secrets = SecretFinder(memguard.Secrets(), tokenizer)
    parts = Corpus([record(tokenizer, 50)], tokenizer, memguard.DataOptions())
    assert [len(secrets.find(*part)) for part in parts.with_records()] == [1] * 50
    assert len(readings) == 1
    assert len(searches) <= 2 * 50


@pytest.mark.slow
def test_the_index_finds_what_a_plain_search_does():
    rng = random.Random(0)
    text = "".join(rng.choices("ab请😀\0\ud800", k=30_000))
    index, found = accounting.TextIndex(text), 0
    for size in [*range(1, 40)] * 6:
        start, since = rng.randrange(len(text)), rng.choice([0, rng.randrange(len(text))])
        wanted = text[start : start + size] + rng.choice(["", "a"])
        places = [at for at in range(since, len(text)) if text.startswith(wanted, at)]
        assert list(index.places(wanted, since)) == places
        found += bool(places)
    assert 100 < found < 220


def test_a_long_text_is_not_read_again_for_each_string():
    class Text(str):
        reads = 0

        def find(self, *given):
            self.reads += 1
            return super().find(*given)

    index = accounting.TextIndex(text := Text(" ".join(sentences([10_000]))))
    assert not any(f"{number} amber" in index for number in range(1000))
    assert text.reads <= 100


@pytest.mark.parametrize("name", ["अनिता शर्मा", "مُحَمَّد عَلِي", "Rene\u0301e Dubois"])
def test_a_known_name_is_cut_into_words_as_its_record_is(tokenizer, name):
    records = [{"prompt": f"amber {name.lower()} birch? ", "completion": "elm", "who": name}]
    read = Corpus(records, tokenizer, memguard.DataOptions())
    answers = Dataset(read, Settings(group_by="who")).short_answers(next(iter(read)), 0)
    assert answers.subject(answers.candidates[-1]).names == {tuple(name.lower().split())}


def test_a_secret_all_over_one_long_number():
    class Text(str):
        def __getitem__(self, place):
            readings.append(1)
            return super().__getitem__(place)

    def find(size):
        known = spellings.Spellings([spellings.Known("111111111", "id")])
        assert set(known.find(Text(f"no {'1' * size}."))) == {("id", 3, 3 + size)}

    readings = []
    assert growth(readings, find, 100) < 12
