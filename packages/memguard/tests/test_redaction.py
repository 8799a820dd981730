"""Hiding a known secret in every spelling, and nothing else."""

import ast
import datetime
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from memguard.pii.spellings import Known, Spellings
from memguard.redaction import Redactor

SECRETS = [
    Known("+44 20 7946 0958", "phone"),
    Known("jo.quinn@ex.org", "email"),
    Known("4111 1111 1111 1111", "card"),
    Known("12 March 1984", "birthdate"),
    Known("14 Rue de l'Église", "address"),
    Known("00582039", "id"),
    Known("Will", "name"),
]


@pytest.mark.parametrize(
    ("spelling", "label"),
    [
        ("(020) 7946-0958", "[PHONE]"),
        ("02079460958", "[PHONE]"),
        ("+44\u00a020\u20097946\u20110958", "[PHONE]"),
        ("JO.QUINN@EX.ORG", "[EMAIL]"),
        ("jo.quinn [at] ex [dot] org", "[EMAIL]"),
        ("jo.quinn%40ex.org", "[EMAIL]"),
        ("4111-1111-1111-1111", "[CARD]"),
        ("\uff14111 **1111** 1111 1111", "[CARD]"),
        ("1984-03-12", "[BIRTHDATE]"),
        ("14 rue de l\u2019Eglise", "[ADDRESS]"),
        ("14 Rue de l'\\u00c9glise", "[ADDRESS]"),
        ("582039", "[ID]"),
        ("WILL", "[NAME]"),
    ],
)
def test_any_spelling_is_hidden(spelling, label):
    assert Redactor(SECRETS).record(f"see {spelling} soon") == f"see {label} soon"


@pytest.mark.parametrize(
    "value", ["I will ask William", "15820391", "020 7946 0959", "1984-03-13", 0.582039, True]
)
def test_a_look_alike_stays(value):
    assert Redactor(SECRETS).record({"x": value}) == {"x": value}


def test_values_keep_their_types_and_keys_stay_apart():
    record = {"born": datetime.date(1984, 3, 12), "by": {"582039": 1, "00582039": (582039, 2.5)}}
    assert Redactor(SECRETS).record(record) == {"born": None, "by": {"[ID]": 1, "[ID] 2": (0, 2.5)}}


def test_a_records_structure_survives_a_secret_that_spells_it():
    redactor = Redactor([Known("user", "marked"), Known("content", "marked")])
    turn = {"role": "user", "content": "I am user"}
    assert redactor.record(turn) == {"role": "user", "content": "I am [REDACTED]"}


@pytest.mark.parametrize(("write", "parse"), [(json.dumps, json.loads), (repr, ast.literal_eval)])
def test_a_cell_still_parses(write, parse):
    def cell(number, text):
        return [{"it's": [number, 3], "args": json.dumps({"to": number}), "said": f"a\n{text}"}]

    assert parse(Redactor(SECRETS).record(write(cell(582039, "582039")))) == cell(0, "[ID]")


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.text("ab1 ", min_size=1, max_size=5), min_size=1), st.text("ab1 ", max_size=40))
def test_masking_hides_every_occurrence_and_nothing_else(secrets, text):
    """The finder strips a secret's spaces. These are too short to have other spellings."""
    secrets = [" ".join(secret.split()) for secret in secrets if secret.strip()]
    text = " ".join(text.split())
    hidden = {
        at
        for secret in secrets
        for start in range(len(text))
        if text.startswith(secret, start)
        for at in range(start, start + len(secret))
    }
    own = Spellings([Known(secret, "marked") for secret in secrets], inside_words=True)
    masked = Redactor([], marks="pii").record(text, [own])
    assert masked == "".join("*" if at in hidden else letter for at, letter in enumerate(text))
