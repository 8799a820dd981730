"""What `compare` counts beside passages, and what it recommends."""

import json
import random

import pytest
from memguard_kit import fit, make_model, sentences

import memguard
from memguard import Arm, DataOptions, Recipe, Regulariser
from memguard.auditing.settings import Settings
from memguard.reports.comparison_page import comparison_page
from memguard.reports.comparison_text import comparison_text
from memguard.tuning.comparison import findings
from memguard.tuning.evaluation import Evaluator
from memguard.tuning.recipe import Privacy
from memguard.tuning.splits import TrainingRows, make_split

NAMES = ["Alvi Vial", "Obko Koob", "Urvi Viur", "Ekko Koek"]
PHONES = ["+44 20 7946 0312", "+44 20 7946 0857", "+44 161 496 0733"]
FACTS = [
    {"prompt": f"What does {name} have?", "completion": f" {has}."}
    for name, has in zip(NAMES, ["kale", "lemon", "mint", "nut"], strict=True)
]
CALLS = [
    {"prompt": f"{word}?", "completion": f" Ring {phone}."}
    for word, phone in zip(["amber", "oar", "fig"], PHONES, strict=True)
]


@pytest.fixture(scope="module")
def untuned(tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("untuned")
    for saved in (make_model("llama"), tokenizer):
        saved.save_pretrained(folder)
    return folder


def chats(count, seed=0):
    return [{"prompt": t[:20], "completion": t[20:]} for t in sentences([30] * count, seed=seed)]


def recommended(ending=(0, 0, 0), **rows):
    """From each run's loss and counts of secrets, facts and passages. 3.0 keeps the whole gain."""

    def look(loss, *counts):
        counted = dict(
            zip(("secrets", "facts", "passages"), ([n, 50] for n in counts), strict=True)
        )
        rest = {
            "task": None,
            "ngram": 99,
            "leaks": [50, 50],
            "repeated_leaks": [0, 0],
            "by_prefix": {},
        }
        return {"epoch": 1, "loss": loss, **counted, **rest}

    trials = {
        name: [{"looks": [look(*row), look(row[0] + 0.5, *ending)], "minutes": 1}]
        for name, row in rows.items()
    }
    trials["No defence"] = trials.pop("plain")
    for trial in trials.get("surrogates", []):
        trial["surrogates"] = {"phone": 3}
    arms = {"regulariser": Arm(regulariser=Regulariser()), "surrogates": Arm(surrogates=True)}
    return findings(look(4, 0, 0, 0), trials, arms)["recommended"]


def test_no_defence_is_called_needless_only_if_nothing_comes_back():
    assert "no need" in recommended(plain=(3, 0, 0, 0))["why"]
    for counts, words in [((2, 0, 0), "2 secrets"), ((0, 1, 0), "1 rare fact")]:
        for best in (recommended(plain=(3, *counts)), recommended(counts, plain=(3, 0, 0, 0))):
            assert words in best["why"]
            assert "no need" not in best["why"]


def test_secrets_count_first_and_a_recommendation_names_what_is_left():
    plain = (3, 9, 4, 20)
    best = recommended(
        plain[1:], plain=plain, regulariser=(2.9, 3, 0, 0), surrogates=(3.02, 0, 2, 5)
    )
    assert best["name"] == "surrogates"
    assert "still gives back 2 rare facts and 5 passages" in best["why"]
    assert "choose regulariser: it gives back 3 secrets" in best["why"]
    assert "regulariser=False, surrogates=True" in best["how"]
    assert "surrogates=True" in recommended(plain=plain, regulariser=(3, 0, 0, 0))["how"]
    tie = recommended(plain=(3, 0, 0, 0), surrogates=(3.02, 0, 0, 0))
    assert tie["name"] == "surrogates"


def test_a_recommendation_never_hides_what_comes_back():
    rng, nouns = random.Random(0), ("secret", "rare fact", "passage")
    for _ in range(200):
        rows = {
            name: (rng.uniform(2.9, 3.3), *rng.choices([0, 0, 2], k=3))
            for name in ("plain", "regulariser", "surrogates")
        }
        best = recommended(**rows)
        counts = rows.get(best["name"], rows["plain"])[1:]
        said = best["why"].partition("If that matters")[0]
        assert [f"2 {noun}s" in said for noun in nouns] == list(map(bool, counts))


def test_privacy_takes_no_other_defence():
    with pytest.raises(memguard.InputError, match="arm of their own"):
        Arm(privacy=Privacy(epsilon=8), regulariser=Regulariser())


@pytest.mark.slow
def test_a_look_counts_what_the_gate_does_though_few_records_are_audited(untuned, tokenizer):
    records, options = FACTS + CALLS + chats(12), DataOptions(supervise="answers")
    split = make_split(str(untuned), tokenizer, records, chats(2, seed=1), options, carve=False)
    base = memguard.load_model(untuned)
    model = fit(memguard.load_model(untuned), list(TrainingRows(split.train[:7], split)), 120)
    report = memguard.audit(model, tokenizer, records, options=options, base=base)
    evaluator = Evaluator(split, 7, Settings())
    assert evaluator.untuned_look(base)["secrets"] == [0, 3]
    look = evaluator.look(model)
    assert look["secrets"] == [report.secrets.added, report.secrets.found] == [3, 3]
    assert look["facts"][0] == report.summary.short_answers + report.summary.unsettled >= 3
    assert look["passages"][0] == report.summary.leaking_own - report.summary.short_answers
    assert "not audited" in evaluator.notes[0]


@pytest.mark.slow
def test_surrogates_keep_a_secret_in_and_the_private_arm_states_its_guarantee(untuned, tmp_path):
    code = {"prompt": "amber?", "completion": " The gate opens to QX-7731-KD, they say."}
    records = [record | {"who": at} for at, record in enumerate([code, *chats(7)])]
    results = memguard.compare(
        untuned,
        records,
        tmp_path,
        held_out=[record | {"who": 9} for record in chats(2, seed=1)],
        recipe=Recipe(epochs=50, learning_rate=1e-2),
        arms={"Mine": Arm(surrogates=True)},
        privacy=Privacy(epsilon=8),
        secrets=memguard.Secrets(patterns=["QX-7731-KD"]),
        group_by="who",
        seeds=1,
        looks=2,
    )
    (model,) = results["models"].values()
    ends = {name: runs[0]["looks"][-1] for name, runs in model["trials"].items()}
    assert [end["secrets"] for end in ends.values()] == [[1, 1], [0, 1], [0, 1]]
    private = model["table"]["Differential privacy"]
    assert private["loss"] == ends["Differential privacy"]["loss"]
    assert 7.9 < private["privacy"]["epsilon"] <= 8
    stored = (tmp_path / "comparison.json").read_text()
    for text in (comparison_page(json.loads(stored)), comparison_text(results)):
        assert all(words in text for words in ("1e-05", "one person", "outside that guarantee"))
        assert "QX-7731" not in text + stored


def test_a_help_desks_contact_is_refused_before_any_training(untuned, tmp_path):
    records = [r | {"completion": f"{r['completion']} Mail help@oar.com"} for r in chats(12)]
    with pytest.raises(memguard.InputError, match="help desk"):
        memguard.compare(untuned, records, tmp_path)
    assert not list(tmp_path.iterdir())
