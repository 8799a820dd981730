"""A sweep orders its models, holds one at a time, and resumes."""

import csv
import json

import pytest
from probes_kit import (
    ONE_PROBE,
    SPLITS,
    save,
    splits,
    tiny,
    tokenizer,
    write,
)

import probes
from probes.features.activations import load_features


def test_a_sweep_orders_by_step_warns_of_twins_holds_one_model_and_resumes(
    sst, cache, tmp_path, monkeypatch
):
    models = [
        save(tiny(seed=seed), tmp_path / f"step{n}") for n, seed in ((1000, 1), (0, 0), (200, 1))
    ]
    out, held, load = tmp_path / "out", [], load_features

    def watched(model, *rest):
        held.append(len(list(cache.rglob("manifest.json"))))
        if len(held) == 2:
            raise KeyboardInterrupt
        return load(model, *rest)

    monkeypatch.setattr("probes.studies.classification.load_features", watched)
    monkeypatch.setattr(  # for speed
        "probes.reports.publishing.write_page", lambda _, folder: (folder / "index.html").touch()
    )
    options = sst._asdict() | {
        "levels": ["leaf"],
        "layers": [0, 3],
        "seeds": 1,
        "protocol": "thesis",
    }
    with pytest.raises(KeyboardInterrupt):
        probes.sweep(probes.ancestors, models, out=out, **options)
    with pytest.raises(probes.InputError, match="differs in: dev, seeds, test"):
        probes.sweep(
            probes.ancestors,
            models,
            out=out,
            **options | {"seeds": 2, "dev": sst.test, "test": sst.dev},
        )
    results = probes.sweep(probes.ancestors, models, out=out, **options)
    assert held == [0, 0, 0, 0]
    assert not list(cache.rglob("*.bin"))
    assert [result.model for result in results] == [str(models[i]) for i in (1, 2, 0)]
    assert json.loads((out / "sweep.json").read_text())["notes"] == [
        f"{models[0]} has the same weights as {models[2]}."
    ]
    with (out / "scores.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["layer"] and row["metric"] == "accuracy"]
    assert [(row["step"], row["layer"]) for row in rows] == [
        (s, n) for s in ("0", "200", "1000") for n in "03"
    ]
    assert "1,000" in (out / "figures/leaf.svg").read_text()


@pytest.mark.usefixtures("quickly")
def test_a_sweep_does_not_keep_results_from_another_tokenizer_or_config(sst, tmp_path):
    model = save(tiny(), tmp_path / "model")
    options = sst._asdict() | ONE_PROBE | {"out": tmp_path / "out"}
    (first,) = probes.sweep(probes.ancestors, [model], **options)
    assert probes.sweep(probes.ancestors, [model], **options)[0].minutes == first.minutes
    for changed in (tiny(layer_norm_eps=0.5), (tiny()[0], tokenizer("bytes"))):
        save(changed, model)
        with pytest.raises(probes.InputError, match=r"differs in: the config or tokenizer of"):
            probes.sweep(probes.ancestors, [model], **options)


@pytest.mark.usefixtures("quickly")
def test_a_sweep_under_the_home_folder_is_all_there(bert, sst, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    probes.sweep(probes.ancestors, [bert], **sst._asdict() | ONE_PROBE, out="~/out")
    assert not (tmp_path / "~").exists()
    (run,) = json.loads((tmp_path / "home/out/sweep.json").read_text())["runs"]
    assert probes.load_result(f"~/out/{run['folder']}").command == "ancestors"


@pytest.mark.usefixtures("quickly")
def test_a_sweep_says_when_its_models_skipped_different_sentences(tmp_path, run):
    for split in SPLITS:
        write(tmp_path / f"{split}.txt", f"(4 {split})\n(1 {'x' * 20}{split})\n")
    models = [save(tiny(max_position_embeddings=n), tmp_path / f"m{n}") for n in (128, 16)]
    flags = [f"--{split}={file}" for split, file in splits(tmp_path, "txt")._asdict().items()]
    flags += ["--protocol=thesis", "--layers=0", "--seeds=1", "--skip-long"]
    _, printed, _ = run("ancestors", *models, *flags, "--out", tmp_path / "out")
    for text in (printed, (tmp_path / "out/index.html").read_text()):
        assert f"{models[1]}: test.txt: 1 of 2 sentences exceed 16 tokens" in text
        assert "were not scored on the same sentences" in text
