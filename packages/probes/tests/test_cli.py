"""The command line, through its real entry point."""

import inspect
import json
import subprocess
import sys

import pytest
import typer.main
from probes_kit import conllu, write

import probes
from probes.cli import app
from probes.demos import SIZES
from probes.features.options import FeatureOptions
from probes.flags import for_api


def flags(files):
    return [part for split, file in files._asdict().items() for part in (f"--{split}", file)]


def test_help_and_inspect_import_no_torch(sst):
    script = f"""
import sys
sys.path[:0] = {sys.path!r}
from probes.cli import app
app(["ancestors", "--help"], standalone_mode=False)
app(["inspect", {str(sst.dev)!r}], standalone_mode=False)
print("heavy:", sorted({{"torch", "transformers", "matplotlib"}} & set(sys.modules)))
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert "--protocol" in done.stdout
    assert done.stdout.endswith("heavy: []\n")


@pytest.mark.parametrize(
    "name", ["ancestors", "classify", "structure", "heads", "vision", "finetune", "apply", "steer"]
)
def test_flags_and_keywords_agree_in_name_and_default(name):
    keywords = dict(inspect.signature(getattr(probes, name)).parameters)
    command = typer.main.get_command(app).commands[name]
    defaults = {own.name: own.default for own in command.params}
    if name == "heads":
        del defaults["train"]
    extra = set(FeatureOptions.__annotations__) if keywords.pop("options", None) else set()
    extra.discard("cache_key")  # this and `labels` are for what is in memory
    keywords.pop("labels", None)
    assert {key.replace("models", "model") for key in defaults} == set(keywords) | extra
    for key, value in for_api(defaults).items():
        if key in keywords and keywords[key].default not in (None, inspect.Parameter.empty):
            assert (tuple(value) if isinstance(value, list) else value) == keywords[key].default, (
                key
            )


def test_inspect(run, tmp_path):
    file = write(tmp_path / "a.txt", "(3 (2 a) (4 (2 b) (3 c)))\n(1 \x1b[31m)\n")
    code, out, _ = run("inspect", file, "--json")
    found = json.loads(out)
    assert (code, found["sentences"], found["words"]) == (0, 2, 4)
    assert found["labels"] == {"2": 2, "3": 2, "1": 1, "4": 1}
    assert found["depths"] == {"0": 1, "1": 1, "2": 2}
    assert "mean 1.2, deepest 2" in run("inspect", file)[1]
    assert "[bold]\ufffd 1" in run("inspect", write(tmp_path / "b.txt", "([bold]\x1b a)"))[1]
    assert run("--version")[1] == f"probes {probes.__version__}\n"


def test_a_run_prints_its_table_and_overwrites_only_when_asked(run, bert, ud, tmp_path):
    command = [
        "ancestors",
        bert,
        *flags(ud),
        "--out",
        tmp_path,
        "--layers=0,-1",
        "--levels",
        "leaf",
    ]
    command += ["--label", "deprel", "--protocol", "thesis", "--seeds", 1]
    write(tmp_path / "mine.txt", "keep")
    write(tmp_path / "result.json", earlier := '{"format_version": 1}')
    code, _, error = run(*command)
    assert (code, "--overwrite" in error) == (2, True)
    code, out, error = run(*command, "--overwrite")
    result = probes.load_result(tmp_path)
    assert (code, result.settings["layers"], result.settings["pooling"]) == (0, [0, 3], "first")
    assert f"{100 * result.best('leaf', condition='word lookup').value:.2f}" in out
    assert "Caching" in error
    assert (tmp_path / "earlier/1/result.json").read_text() == earlier
    assert (tmp_path / "mine.txt").read_text() == "keep"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (["--layers", "9"], "has layers 0 to 3"),
        (["--layers", "8-2"], "rising ranges"),
        (["--levels", "parent0"], "no level 'parent0'"),
        (["--controls", "random-weight"], "Did you mean random-weights?"),
        (["--label", "upos"], "chooses a CoNLL-U column"),
        (["--example", "999"], "--example must be from 1 to 25"),
        (["--seeds", "0"], "seeds must be"),
        (["--device", "abacus"], "Device 'abacus'"),
        (["--vectors", "absent.txt"], "absent.txt: cannot be read"),
        (["--dev", "absent.txt"], "absent.txt: cannot be read"),
    ],
)
def test_bad_flags_exit_2_before_any_weight_loads(change, message, run, bert, sst, tmp_path):
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        (tmp_path / name).write_bytes((bert / name).read_bytes())
    code, out, error = run("ancestors", tmp_path, *flags(sst), "--out", tmp_path / "out", *change)
    assert (code, out, error.count("\n")) == (2, "", 1)
    assert message in error
    assert not (tmp_path / "out").exists()


def test_commands_refuse_the_wrong_kind_of_input(run, sst, ud, tmp_path):
    out, model = ["--out", tmp_path / "out"], tmp_path / "no model"
    tagged = write(tmp_path / "tagged.conllu", conllu("a/_ b/_"))
    (tmp_path / "newer").mkdir()
    write(tmp_path / "newer/result.json", '{"format_version": 2}')
    for command, message in (
        (["structure", model, *flags(sst), *out], "this needs CoNLL-U"),
        (
            ["structure", model, *flags(ud._replace(dev=tagged)), *out],
            "line 1: this sentence has no heads",
        ),
        (["ancestors", model, *flags(ud), "--binary", *out], "--binary needs sentiment"),
        (
            ["ancestors", model, *flags(sst._replace(dev=sst.test)), *out],
            "All 25 sentences of test",
        ),
        (["ancestors", model, *flags(sst._replace(dev=ud.dev)), *out], "splits of one data set"),
        (["classify", model, *flags(sst), *out], "no such file or folder"),
        (["finetune", model, *flags(ud), *out], "labels words"),
        (["heads", tagged, *flags(ud), *out], "needs a Hugging Face model"),
        (["compare", tmp_path, *out], "two runs or more"),
        (["parse", tmp_path, "a", "sentence"], "has no result.json"),
        (["parse", tmp_path / "newer", "a"], "format_version 2"),
    ):
        code, _, error = run(*command)
        assert (code, message in error) == (2, True), error


@pytest.mark.slow
def test_the_demo_runs_on_any_model(run, bert, tmp_path, monkeypatch):
    for name in ("classifiers", "structural"):
        monkeypatch.setattr(f"probes.methods.{name}.MAX_ROUNDS", 1)
        monkeypatch.setattr(f"probes.methods.{name}.ROUND_STEPS", 2)
    monkeypatch.setattr("probes.reports.publishing.write_page", lambda *_: None)  # for speed
    for split in SIZES:
        monkeypatch.setitem(SIZES, split, 30)
    (tmp_path / ".unfinished/cache/left-by-a-kill").mkdir(parents=True)
    code, out, _ = run("demo", "--model", bert, "--out", tmp_path)
    assert not list(tmp_path.glob(".*"))
    assert (code, "random weights" in out, "UUAS" in out) == (0, True, True)
    assert (tmp_path / "index.html").read_text().count("<img") == 5
    assert probes.inspect(tmp_path / "treebank/test.conllu")["sentences"] == 30


@pytest.mark.very_slow
def test_the_demos_own_model_beats_the_baselines(tmp_path):
    ancestors, structure, heads = probes.demo(tmp_path)
    assert ancestors.best("root").low > ancestors.best("root", condition="word lookup").value
    assert structure.best("distance").low > structure.best("distance", condition="chain").high
    assert heads.best("obj").value > 0.8
