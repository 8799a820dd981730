"""Which tokens the regulariser acts on."""

import pytest
from memguard_kit import collate, sentences
from memguard_updates import REGULARISER, TOKENIZER, guard_of, loader_of, nudge, start

import memguard
from memguard.data.public import Public
from memguard.defences.batches import Batch
from memguard.defences.own_tokens import OwnTokens

OTHERS = [f" {text}" for text in sentences([20] * 40, seed=1)]
PASSAGE, PROMPT = (f" {text}" for text in sentences([24, 150], seed=2))


def own_share(texts, width=None, people=()):
    """Of the passage's tokens. With `width`, the texts are wrapped into rows of that size."""
    rows = TOKENIZER(texts).input_ids
    if width:
        stream = [token for row in rows for token in [*row, 0]]
        rows = [stream[at : at + width] for at in range(0, len(stream), width)]
    own = OwnTokens([collate([row]) for row in rows], TOKENIZER, None, Public((), None), people)
    return own.mask(Batch.of(collate([TOKENIZER(PASSAGE).input_ids]))).float().mean().item()


def test_a_passage_that_unlike_records_hold_is_nobodys_own():
    long = [f" {text}" for text in sentences(range(60, 68), seed=3)]
    assert own_share([text + PASSAGE for text in long] + OTHERS) == 0
    assert own_share([text + PASSAGE for text in long[:5]] + OTHERS) == 1


@pytest.mark.parametrize("prompt", ["", PROMPT], ids=["bare", "behind-a-long-prompt"])
def test_copies_and_near_copies_do_not_make_a_passage_stock(prompt):
    near = [f"{PASSAGE} {word}" for word in sentences([1] * 12, seed=3)]
    varied = [f" {text}" for text in sentences(range(10, 50), seed=1)]
    assert own_share([prompt + text for text in [PASSAGE] * 30 + near + varied]) == 1


@pytest.mark.parametrize("who", ["Ana Ruiz", "ana@pine.org", None], ids=["name", "secret", "id"])
def test_nor_do_one_persons_different_notes(who):
    notes = [f"{who or ''} {text}{PASSAGE}" for text in sentences(range(60, 68), seed=3)]
    assert own_share(notes + OTHERS, people=() if who else ["7"] * 8 + [""] * 40) == 1


def test_nor_does_joining_its_copies_to_other_records():
    long = sentences(range(60, 76), seed=3)
    assert own_share([f"{text}<eos>{PASSAGE}<eos>" for text in long] + OTHERS) == 1


def test_nor_does_wrapping_its_copies_into_rows():
    assert own_share([text for other in OTHERS for text in (other, PASSAGE)], width=67) == 1


@pytest.mark.parametrize(
    ("regulariser", "is_spared"),
    [
        (REGULARISER, True),
        (memguard.Regulariser.thesis(threshold=0, strength=1e26, two_sided=True), False),
    ],
)
def test_an_answer_that_quotes_its_prompt_has_no_penalty(regulariser, is_spared):
    def penalty(answer):
        model, (prompt, answer) = start(), TOKENIZER([PASSAGE, answer]).input_ids
        rows = [{"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}]
        guard = guard_of(model, loader_of(rows), regulariser=regulariser)
        nudge(model)
        return (guard.loss(model, collate(rows)) - model(**collate(rows)).loss).item()

    assert (penalty(PASSAGE) < 1e-5) == is_spared
    assert penalty(OTHERS[0]) > 1e-2
