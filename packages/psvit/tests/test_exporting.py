"""An export says nothing of which clips trained it, and its scores say that it cannot."""

import json
import re
import shutil

import numpy as np
import psvit_kit as kit
import pytest

import psvit
from psvit import InputError
from psvit.checkpoint import read_tensors, write_tensors
from psvit.reports.evaluation import evaluate_text

CLIPS = kit.drifting(20, 10)
UNCHECKED = "Overlap with the training data could not be checked"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    np.save(folder / "patient_7.npy", CLIPS)
    psvit.train(folder / "patient_7.npy", folder / "run", **kit.QUICK, steps=1, axes="NTCHW")
    return folder / "run"


def telltales(folder):
    """Hashes, the data's name and unrounded scores, in any file."""
    stored = b" ".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
    pattern = rb'"([0-9a-f]{16,})"|(patient_7)|(?:score|loss|l1)": (\d\.\d{6})'
    return {match.lastindex for match in re.finditer(pattern, stored)}


def test_no_file_of_an_export_tells_of_the_data(run, tmp_path):
    run = shutil.copytree(run, tmp_path / "run")
    weights = read_tensors(run / "model.safetensors")[0]
    write_tensors(run / "model.safetensors", weights, {"data": "patient_7"})
    assert telltales(run) == {1, 2, 3}
    exported = psvit.export(run, tmp_path / "export")
    assert not telltales(exported)
    assert psvit.read_run(exported)["inputs"] == {"fps": None, "axes": "NTCHW"}


def test_facts_of_ones_own_travel_only_when_given(tmp_path, caplog):
    facts = {"source": "patient_7", "units": "kelvin"}
    psvit.fit(
        kit.plain_model(),
        lambda n: CLIPS[n % 20],
        tmp_path / "run",
        recipe=psvit.Recipe(steps=1, batch_size=2, precision="fp32"),
        validate=lambda _: 0.5,
        inputs={"mine": "0123456789abcdef"},
        facts=facts,
    )
    exported = psvit.export(tmp_path / "run", tmp_path / "export", facts={"units": "kelvin"})
    assert (telltales(exported), psvit.read_run(exported)["units"]) == (set(), "kelvin")
    assert "not exported: source." in caplog.text


def test_scores_of_an_export_and_of_its_offspring_say_that_overlap_is_unknown(run, tmp_path):
    exported = psvit.export(run, tmp_path / "export")
    child, grandchild = tmp_path / "child", tmp_path / "grandchild"
    psvit.train(~CLIPS, child, init=exported, steps=1, batch_size=2)
    psvit.train(~CLIPS, grandchild, init=child, steps=1, batch_size=2)
    for model, count, is_known in ((run, 2, True), (exported, 20, False), (grandchild, 20, False)):
        out = tmp_path / f"report of {model.name}"
        metrics = psvit.evaluate(model, CLIPS, out if model != grandchild else None, steps=7)
        assert (metrics["clips"], metrics["overlap"]) == (count, {"can_be_checked": is_known})
        assert (UNCHECKED in "".join(evaluate_text(metrics))) != is_known
        if out.exists():
            assert json.loads((out / "metrics.json").read_text())["overlap"] == metrics["overlap"]
            assert (UNCHECKED in (out / "index.html").read_text()) != is_known
    with pytest.raises(InputError, match="no record of which clips validated"):
        psvit.evaluate(exported, CLIPS, split="val")
    with pytest.raises(InputError, match="is an export"):
        psvit.train(~CLIPS, exported, **kit.QUICK, steps=1, axes="NTCHW")


def test_an_export_of_the_first_release_opens_and_is_not_left_inside_a_new_one(tmp_path):
    ignored = shutil.ignore_patterns("resume*")  # it copied the run's other files
    old = shutil.copytree(kit.STORED / "run", tmp_path / "old", ignore=ignored)
    assert psvit.evaluate(old, kit.STORED / "set", steps=2)["overlap"]["can_be_checked"]
    with pytest.raises(InputError, match="holds hashes of training data"):
        psvit.export(kit.STORED / "run", old, overwrite=True)
    for _ in range(2):
        assert not telltales(psvit.export(old, tmp_path / "new", overwrite=True))


@pytest.mark.parametrize(
    ("job", "out"),
    [
        *((job, "report") for job in ("evaluate", "probe", "inspect", "intervene")),
        ("evaluate", "."),
        ("predict", "samples/new.gif"),
    ],
)
def test_nothing_that_names_or_shows_the_data_is_written_into_an_export(run, tmp_path, job, out):
    exported, data = psvit.export(run, tmp_path / "export"), run.with_name("patient_7.npy")
    (tmp_path / "link").symlink_to(exported)
    before = sorted(exported.rglob("*"))
    for model, folder in ((exported, exported), (run, tmp_path / "link")):
        with pytest.raises(InputError, match="is an export, which is meant to be shared"):
            getattr(psvit, job)(model, data, folder / out, overwrite=True)
    with pytest.raises(InputError, match="is an export, which is meant to be shared"):
        psvit.train(data, exported / "tuned", init=exported, steps=1)
    assert sorted(exported.rglob("*")) == before


def test_a_report_is_neither_copied_to_an_export_nor_left_in_one(run, tmp_path):
    exported = psvit.export(run, tmp_path / "export")
    psvit.evaluate(exported, run.with_name("patient_7.npy"), tmp_path / "report", steps=1, clips=1)
    shutil.move(tmp_path / "report", exported)
    assert 2 in telltales(exported)
    assert not telltales(psvit.export(exported, tmp_path / "again"))
    with pytest.raises(InputError, match="report holds a report, which names and shows your data"):
        psvit.export(run, exported, overwrite=True)
