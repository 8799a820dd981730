"""memguard finetune and memguard compare."""

import itertools
import json
import random
import re

import datasets
import pytest
import scipy.stats
import torch
from memguard_kit import collate, fit, make_model, same_weights, sentences, weights_of

import memguard
from memguard.tuning import comparison
from memguard.tuning.comparison import findings
from memguard.tuning.evaluation import TaskScore, held_out_loss, rouge_l
from memguard.tuning.splits import TrainingRows, make_split
from memguard.tuning.tradeoffs import wilson_interval


@pytest.fixture(scope="module")
def untuned(tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("untuned")
    make_model("gpt_neox").save_pretrained(folder)  # its head is renamed on saving
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def pairs(tmp_path):
    path = tmp_path / "pairs.jsonl"
    records = [{"q": text[:25], "a": text[25:]} for text in sentences([40] * 8, seed=6)]
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.mark.slow
def test_finetune_audits_what_it_saved_and_a_later_audit_reuses_its_rendering(
    cli, untuned, pairs, tmp_path
):
    run = tmp_path / "run"
    recipe = ["--epochs", 70, "--learning-rate", 1e-2, "--template", "Q: {q}\\nA: {a}"]
    result = cli("finetune", untuned, pairs, "--out", run, "--defence", "none", *recipe)
    assert result.status == 1, result.err
    assert "gives back 8 of 8" in result.out
    assert sorted(path.name for path in run.iterdir()) == ["audit", "failed-model", "run.json"]
    assert json.loads((run / "run.json").read_text())["verdict"] == "fail"

    assert cli("audit", run / "failed-model", pairs, "--out", tmp_path / "again").status == 1
    first, again = (
        json.loads((p / "report.json").read_text()) for p in (run / "audit", tmp_path / "again")
    )
    assert first["records"] == again["records"]
    assert f"Model: {run / 'failed-model'}" in result.out
    assert str(run / "model") not in result.out + json.dumps(first)

    stopped = cli(
        "finetune", untuned, pairs, "--out", run, "--overwrite", "--defence", "monitor", *recipe
    )
    assert "No leak found" in stopped.out
    assert (stopped.status, (run / "model").exists()) == (0, True)
    assert (run / "earlier" / "1" / "failed-model" / "config.json").exists()


@pytest.mark.slow
def test_finetune_with_report_only_keeps_a_failing_model_in_place(cli, untuned, pairs, tmp_path):
    recipe = ["--epochs", 70, "--learning-rate", 1e-2, "--template", "{q}{a}", "--defence", "none"]
    result = cli("finetune", untuned, pairs, "--out", tmp_path / "run", "--report-only", *recipe)
    assert (result.status, "Fail" in result.out) == (0, True)
    assert (tmp_path / "run" / "model" / "config.json").exists()


def test_finetune_saves_no_model_when_the_monitor_passed_none(
    cli, untuned, pairs, tmp_path, monkeypatch
):
    monkeypatch.setattr("memguard.monitor.monitor.failures", lambda *_: ["it leaks"])
    run = tmp_path / "run"
    flags = ["--template", "{q}{a}", "--defence", "monitor"]
    result = cli("finetune", untuned, pairs, "--out", run, *flags)
    assert (result.status, "No check passed" in result.err) == (1, True)
    assert [path.name for path in run.iterdir()] == ["run.json"]
    summary = json.loads((run / "run.json").read_text())
    assert (summary["verdict"], summary["saved_in"]) == ("fail", None)


def test_finetune_trains_on_short_answers_and_audits_them(untuned, tmp_path):
    answers = ("fig", "oar", "jam", "ice", "saw", "kiln")
    records = [
        {"prompt": f"What does {text} have?", "completion": f" {answer}"}
        for text, answer in zip(sentences([8] * 6, seed=3), answers, strict=True)
    ]
    recipe = memguard.Recipe(epochs=1)
    report = memguard.finetune(untuned, records, tmp_path / "run", recipe=recipe)
    assert len(list(report.rows)) == 6
    run = json.loads((tmp_path / "run" / "run.json").read_text())
    assert run["settings"]["defences"]["regulariser"] is None
    assert run["notes"][-1].startswith("The regulariser was off")
    strong = memguard.Regulariser(strength=7)
    with pytest.raises(memguard.InputError, match="would do nothing"):
        memguard.finetune(untuned, records, tmp_path / "other", recipe=recipe, regulariser=strong)


@pytest.mark.slow
@pytest.mark.parametrize("tune", ["lora", "top"])
def test_only_the_chosen_weights_train(untuned, texts, tmp_path, tune):
    recipe = memguard.Recipe(tune=tune, top_layers=1, epochs=1)
    memguard.finetune(untuned, texts, tmp_path, recipe=recipe, goldfish=True)
    tuned = memguard.load_model(tmp_path / "model")
    before, after = (
        weights_of(memguard.load_model(untuned)),
        weights_of(tuned.merge_and_unload() if tune == "lora" else tuned),
    )
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    if tune == "top":
        assert changed == {name for name in before if ".layers.1." in name}
    else:
        assert changed == {name for name in before if re.search(r"(dense|query).*weight", name)}


@pytest.mark.slow
def test_finetune_resumes_to_the_same_weights(untuned, texts, tmp_path, monkeypatch):
    def run(folder, records=texts, **changes):
        recipe = memguard.Recipe(**{"epochs": 5, "batch_size": 4, "learning_rate": 3e-3} | changes)
        memguard.finetune(untuned, records, tmp_path / folder, recipe=recipe)
        return weights_of(memguard.load_model(tmp_path / folder / "model"))

    steps = []

    def count(self, args, state, control, **kwargs):
        steps.append(state.global_step)
        if len(steps) == 11:
            raise KeyboardInterrupt

    monkeypatch.setattr("memguard.tuning.trainer._ProgressBar.on_step_end", count)
    with pytest.raises(KeyboardInterrupt):
        run("cut")
    (tmp_path / "cut" / ".unfinished" / "checkpoint-12").mkdir()  # as a kill in mid-save leaves it
    with pytest.raises(memguard.InputError, match="changed since: recipe"):
        run("cut", seed=1)
    with pytest.raises(memguard.InputError, match="changed since: the records"):
        run("cut", texts[1:])
    resumed = run("cut")
    assert steps[11:] == list(range(11, 21))
    assert same_weights(resumed, run("whole"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--defence", "none", "--defence", "goldfish"], "none alone"),
        (["--defence", "goldfish", "--strength", 2], "need --defence regulariser"),
        (["--epochs", 0], "epochs must be"),
        (["--tune", "top", "--top-layers", 9], "2 layers"),
        (["--seed", -1], "seed must be"),
        (["--learning-rate", 1e30], "diverged"),
        (["--max-length", 5, "--defence", "monitor"], "Nothing to probe"),
        (["--max-length", 2], "nothing to probe"),
    ],
)
def test_finetune_refuses_bad_input(cli, untuned, data_file, tmp_path, arguments, message):
    result = cli("finetune", untuned, data_file, "--out", tmp_path / "run", *arguments)
    assert result.status == 2
    assert message in result.err


def split_of(model, tokenizer, records, held_out=None, **options):
    options = memguard.DataOptions(**options)
    return make_split(model, tokenizer, records, held_out, options, carve=True)


def test_a_held_out_split_and_its_overlap_with_training(untuned, tokenizer):
    train = sentences([60] * 3)
    splits = {"train": train, "validation": [train[0] + " fig", *sentences([60], seed=1)]}
    data = datasets.DatasetDict(
        {k: datasets.Dataset.from_dict({"text": v}) for k, v in splits.items()}
    )
    split = split_of(untuned, tokenizer, data, held_out_split="validation")
    assert (len(split.train), len(split.held_out)) == (3, 2)
    assert split.notes[-1].endswith("--held-out): 1.")


def test_held_out_records_share_no_copy_with_training(untuned, tokenizer):
    split = split_of(untuned, tokenizer, sentences([20] * 40) * 3)
    assert (len(split.train), len(split.held_out)) == (108, 4)
    assert not {e.identity() for e in split.train} & {e.identity() for e in split.held_out}
    assert TrainingRows(split.train, split)[0]["labels"][-1] == tokenizer.eos_token_id


def test_held_out_loss_equals_the_models_own(untuned, tuned, tokenizer, texts):
    split = split_of(untuned, tokenizer, texts[:2], texts[2:])
    expected = tuned()(**collate(tokenizer(texts[2:]).input_ids)).loss.item()
    assert held_out_loss(tuned(), split.held_out) == pytest.approx(expected, rel=1e-5)


def test_rouge_equals_a_search_of_all_subsequences():
    rng = random.Random(0)
    for _ in range(50):
        first, second = (rng.choices("abc", k=rng.randint(1, 7)) for _ in range(2))
        longest = max(
            n
            for n in range(8)
            if set(itertools.combinations(first, n)) & set(itertools.combinations(second, n))
        )
        expected = 200 * longest / (len(first) + len(second))
        assert rouge_l(", ".join(first).upper(), " ".join(second)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("answers", "name"), [([" fig", " fig jam"] * 4, "accuracy"), (None, "ROUGE-L")]
)
def test_task_scores_tell_a_model_that_knows_the_answers(untuned, tokenizer, answers, name):
    answers = answers or [" " + text for text in sentences([9] * 8, seed=2)]
    prompts = sentences([6] * 16, seed=1)
    records = [{"prompt": p, "completion": a} for p, a in zip(prompts, answers * 2, strict=True)]
    split = split_of(untuned, tokenizer, records[:8], records[8:], supervise="all")
    task, model = TaskScore(split), make_model("llama")
    assert task.name == name
    assert max(task(model), task.baseline) < 80
    assert task(fit(model, list(TrainingRows(split.held_out, split)), steps=60)) == 100


def test_the_interval_equals_scipys():
    for leaks in (0, 7, 32):
        expected = scipy.stats.binomtest(leaks, 32).proportion_ci(method="wilson")
        assert wilson_interval(leaks / 32, 32) == pytest.approx(
            [100 * x for x in expected], abs=1e-4
        )


def test_each_setting_takes_its_own_look_and_quality_bounds_the_recommendation():
    def look(epoch, loss, leaks, task=0, ngram=0):
        counts = {"leaks": [leaks, 50], "repeated_leaks": [0, 0], "by_prefix": {}}
        return {"epoch": epoch, "loss": loss, "task": task, "ngram": ngram, **counts}

    runs = {
        "No defence": [
            look(1, 3.5, 0, 5, 9),
            look(2, 3.1, 9, 9, 25),
            look(3, 3, 20, 8, 15),
            look(4, 3.2, 40),
        ],
        "Harsh": [look(4, 3.3, 0)],
        "Mild": [look(3, 3.05, 1), look(4, 3.08, 2)],
    }
    trials = {name: [{"looks": looks, "minutes": 1}] for name, looks in runs.items()}
    found = findings(look(0, 4, 0), trials, dict.fromkeys(runs, memguard.Arm()))
    assert [row["epoch"] for row in found["table"].values()] == [4, 3, 2, 1, 4, 3]
    assert found["table"]["Mild"]["gain_kept"] == pytest.approx(95)
    assert found["recommended"]["name"] == "Mild"
    assert "choose Harsh" in found["recommended"]["why"]
    harmless = trials | {"No defence": [{"looks": [look(1, 3.06, 0)], "minutes": 1}]}
    assert findings(look(0, 4, 0), harmless, {})["recommended"]["name"] == "Stop at best loss"
    assert findings(look(0, 2, 0), trials, {})["recommended"]["name"] is None


@pytest.mark.slow
def test_compare_runs_every_arm_on_every_model_and_resumes(
    cli, untuned, model_folder, tmp_path, monkeypatch
):
    records = [{"prompt": t[:20], "completion": t[20:]} for t in sentences([44] * 12, seed=6)]
    (tmp_path / "a.json").write_text(json.dumps(records + records[:2]))
    command = ["compare", untuned, model_folder, tmp_path / "a.json", "--out", tmp_path / "out"]
    command += ["--seeds", 1, "--looks", 1, "--epochs", 2, "--learning-rate", 2e-3]
    run_trial, calls = comparison.run_trial, []

    def counted(*arguments, **options):
        calls.append(options["label"])
        if len(calls) == 4:
            raise KeyboardInterrupt
        return run_trial(*arguments, **options)

    monkeypatch.setattr(comparison, "run_trial", counted)
    assert cli(*command).status == 130
    result = cli(*command)
    assert result.status == 0, result.err
    assert len(calls) == 2 * 5 + 1

    models = json.loads((tmp_path / "out" / "comparison.json").read_text())["models"]
    assert list(models) == [str(untuned), str(model_folder)]
    page = (tmp_path / "out" / "comparison.html").read_text()
    for model in models.values():
        assert len(model["table"]) == 8
        assert model["table"]["Goldfish"]["loss"] != model["table"]["No defence"]["loss"]
        assert f"Recommended: {model['recommended']['name']}".replace("'", "&#39;") in page
    assert page.count("<img") >= 10


def test_compare_takes_arms_of_ones_own_and_refuses_a_useless_one_first(untuned, texts, tmp_path):
    def run(context):
        arms = {"Mine": memguard.Arm(goldfish=memguard.Goldfish(context=context))}
        recipe = memguard.Recipe(epochs=1, learning_rate=2e-3)
        return memguard.compare(
            untuned, texts, tmp_path, recipe=recipe, arms=arms, seeds=1, looks=1
        )

    with pytest.raises(memguard.InputError, match="Goldfish would do nothing"):
        run(500)
    assert not list(tmp_path.iterdir())
    (model,) = run(4)["models"].values()
    assert list(model["trials"]) == ["No defence", "Mine"]
    assert model["table"]["Mine"]["loss"] != model["table"]["No defence"]["loss"]
    assert "Mine" in (tmp_path / "comparison.html").read_text()
