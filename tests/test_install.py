"""memguard installs alone, outside the checkout, and audits there."""

import json
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from memguard_kit import fit, make_model, make_tokenizer, sentences

ROOT = Path(__file__).parents[1]
SIBLINGS = {"probes", "simdata", "psvit", "psvit-kernels", "framecast", "transformer-hierarchy"}


def run(*command, cwd):
    clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(
        command, cwd=cwd, env=clean, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def from_wheel(folder):
    run(sys.executable, "-m", "build", "-o", folder, ROOT / "packages/memguard", cwd=folder)
    return next(folder.glob("memguard-*.whl"))


def from_git(folder):
    """A repository of the working tree, so that uncommitted changes are tested too."""
    clone = folder / "repository"
    shutil.copytree(ROOT / "packages", clone / "packages", ignore=shutil.ignore_patterns("__pyc*"))
    run("git", "init", cwd=clone)
    run("git", "add", ".", cwd=clone)
    run(
        "git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@test.invalid",
        "commit",
        "-m.",
        cwd=clone,
    )
    return f"git+{clone.as_uri()}#subdirectory=packages/memguard"


@pytest.mark.slow
@pytest.mark.parametrize("source", [from_wheel, from_git])
def test_a_clean_install_runs_the_audit(tmp_path, source):
    venv.create(tmp_path / "env", with_pip=True)
    programs = tmp_path / "env" / ("Scripts" if os.name == "nt" else "bin")
    install = ["install", "--no-compile", "-c", ROOT / "constraints.txt", source(tmp_path)]
    run(programs / "pip", *install, cwd=tmp_path)
    listed = json.loads(run(programs / "pip", "list", "--format=json", cwd=tmp_path))
    assert not {package["name"] for package in listed} & (SIBLINGS | {"trl", "peft", "datasets"})

    tokenizer, texts = make_tokenizer(), sentences([45] * 4)
    fit(make_model(), tokenizer(texts[:2]).input_ids).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    (tmp_path / "data.txt").write_text("\n".join(texts))
    run(programs / "memguard", "audit", "model", "data.txt", "--out", "out", cwd=tmp_path)

    report = json.loads((tmp_path / "out" / "report.json").read_text())
    assert [row["verbatim"] for row in report["records"]] == [True, True, False, False]
    assert "gives back 2 of 4" in (tmp_path / "out" / "report.html").read_text()
    shutil.rmtree(tmp_path / "env")
