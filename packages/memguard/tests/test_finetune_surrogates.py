"""What finetune's model is shown of the secrets, under each choice of flags."""

import json

import pytest
from memguard_kit import make_model, mostly_slow, sentences

import memguard
from memguard.tuning import train

EMAIL, MARKED, CODE = "ann.lee@quay.org", "larch thorn zephyr", "ZX-40417"


@pytest.fixture(scope="module")
def untuned(tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("untuned")
    make_model("llama").save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def data(tmp_path):
    records = [{"text": text, "pii": [], "who": text[:2]} for text in sentences([16] * 3)]
    records[1] |= {"text": f"{records[1]['text']} {EMAIL} {MARKED}, {CODE}", "pii": [MARKED]}
    (path := tmp_path / "data.jsonl").write_text("".join(f"{json.dumps(r)}\n" for r in records))
    return path


@pytest.fixture
def shown(tokenizer, monkeypatch, no_charts):
    """The text of every training pass."""
    texts, build = [], train.build_trainer

    def watched(*arguments, **options):
        trainer = build(*arguments, **options)

        def keep(layer, inputs):
            texts.extend(tokenizer.batch_decode(inputs[0]) if layer.training else ())

        trainer.model.get_input_embeddings().register_forward_pre_hook(keep)
        return trainer

    monkeypatch.setattr(train, "build_trainer", watched)
    return texts


@pytest.mark.parametrize(
    ("flags", "hidden"),
    mostly_slow(
        [
            (["--secret-field", "pii", "--secret-pattern", CODE], {EMAIL, MARKED, CODE}),
            (["--defence", "surrogates", "--group-by", "who"], {EMAIL}),
            (["--epsilon", 8, "--secret-field", "pii"], {EMAIL, MARKED}),
            (["--allow-secret", ".*@quay.org"], set()),
            (["--no-surrogates"], None),
            (["--defence", "monitor"], None),
            (["--defence", "none", "--secret-field", "pii"], None),
        ]
    ),
)
def test_the_model_is_shown_surrogates(cli, untuned, data, shown, tmp_path, flags, hidden):
    result = cli("finetune", untuned, data, "--out", tmp_path / "run", "--epochs", 1, *flags)
    assert result.status in (0, 3), result.err
    assert {one for one in (EMAIL, MARKED, CODE) if one not in "".join(shown)} == (hidden or set())
    stored = (tmp_path / "run" / "run.json").read_text()
    replaced = json.loads(stored)["surrogates"]
    assert CODE not in stored
    if hidden is None:
        assert (replaced, "surrogate" in result.out) == (None, False)
        return
    assert sum(replaced.values()) == len(hidden)
    assert ("e-mail addresses (1)" in result.out) == bool(hidden)
    report = json.loads((tmp_path / "run" / "audit" / "report.json").read_text())
    assert report["secrets"]["found"] == len(hidden)
    assert (report["groups"] is not None) == ("--group-by" in flags)


@pytest.mark.slow
def test_surrogates_stay_on_when_answers_are_too_short_for_the_regulariser(
    untuned, shown, tmp_path
):
    records = [{"prompt": f"What does {who} have?", "completion": " fig"} for who in (EMAIL, "Bo")]
    memguard.finetune(untuned, records, tmp_path, recipe=memguard.Recipe(epochs=1))
    run = json.loads((tmp_path / "run.json").read_text())
    assert (run["settings"]["defences"]["regulariser"], run["surrogates"]) == (None, {"email": 1})
    assert ("What does" in "".join(shown), EMAIL in "".join(shown)) == (True, False)


@pytest.mark.slow
def test_a_run_begun_without_surrogates_says_how_to_finish(
    cli, untuned, data, tmp_path, monkeypatch, no_charts
):
    def interrupt(*_):
        raise KeyboardInterrupt

    command = ["finetune", untuned, data, "--out", tmp_path / "run", "--epochs", 1]
    with monkeypatch.context() as patch:
        patch.setattr(train.FineTune, "_run_trainer", interrupt)
        assert cli(*command, "--no-surrogates").status == 130
    # As releases before surrogates stored them.
    inputs = json.loads((tmp_path / "run" / ".unfinished" / "inputs.json").read_text())["inputs"]
    assert list(inputs["defences"]) == ["regulariser", "goldfish", "monitor"]
    refused = cli(*command)
    assert (refused.status, "--no-surrogates" in refused.err) == (2, True)
    assert cli(*command, "--no-surrogates").status in (0, 3)


@pytest.mark.parametrize(
    "flags",
    [["--defence", "surrogates", "--no-surrogates"], ["--defence", "none", "--replace-shared"]],
)
def test_flags_that_contradict_each_other_are_refused(cli, untuned, data, tmp_path, flags):
    result = cli("finetune", untuned, data, "--out", tmp_path / "run", *flags)
    assert (result.status, "Surrogates are off" in result.err) == (2, True)
