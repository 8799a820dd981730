"""The packages install outside the checkout, with no needless sibling, and work there."""

import json
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from memguard_kit import fit, make_model, make_tokenizer, sentences
from probes_kit import save, tiny

pytestmark = pytest.mark.very_slow
ROOT = Path(__file__).parents[1]
OURS = {"memguard", "probes", "simdata", "psvit", "psvit-kernels", "framecast"}


def run(*command, cwd):
    clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    clean["PROBES_CACHE"] = str(cwd / "cache")
    result = subprocess.run(
        command, cwd=cwd, env=clean, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def built(folder, packages, *options):
    for package in packages:
        source = ROOT / "packages" / package
        run(sys.executable, "-m", "build", *options, "-o", folder, source, cwd=folder)


def repository(folder):
    """Of the working tree, so that uncommitted changes are tested too."""
    clone, caches = folder / "repository", shutil.ignore_patterns("__pycache__")
    for name in ("packages", "common"):
        shutil.copytree(ROOT / name, clone / name, symlinks=True, ignore=caches)
    author = ["-c", "user.name=test", "-c", "user.email=test@test.invalid"]
    for command in (["init"], ["add", "."], [*author, "commit", "-m."]):
        run("git", *command, cwd=clone)
    return clone


def from_wheel(folder, packages):
    built(folder, packages)
    return list(folder.glob("*.whl"))


def from_source_archive(folder, packages):
    built(folder, packages, "--sdist")
    return list(folder.glob("*.tar.gz"))


def from_git(folder, packages):
    url = repository(folder).as_uri()
    return [f"git+{url}#subdirectory=packages/{package}" for package in packages]


def from_checkout_without_symlinks(folder, packages):
    run("git", "clone", "-c", "core.symlinks=false", repository(folder), "checkout", cwd=folder)
    assert (folder / "checkout/packages/psvit/src/psvit/_common").is_file()
    return [folder / "checkout/packages" / package for package in packages]


@pytest.fixture(params=[from_wheel, from_source_archive, from_git, from_checkout_without_symlinks])
def install(request, tmp_path):
    """Gives a function that runs a line in the new environment, and the names installed there."""
    programs = tmp_path / "env" / ("Scripts" if os.name == "nt" else "bin")

    def command(line):
        program, *arguments = line.split()
        return run(programs / program, *arguments, cwd=tmp_path)

    def installed(*packages):
        venv.create(tmp_path / "env", with_pip=True)
        options = ["install", "--no-compile", "-c", ROOT / "constraints.txt"]
        run(programs / "pip", *options, *request.param(tmp_path, packages), cwd=tmp_path)
        return command, {one["name"] for one in json.loads(command("pip list --format=json"))}

    yield installed
    shutil.rmtree(tmp_path / "env", ignore_errors=True)


def test_memguard_audits_and_runs_its_demo(install, tmp_path):
    command, names = install("memguard")
    assert names & (OURS | {"trl", "peft", "datasets"}) == {"memguard"}
    tokenizer, texts = make_tokenizer(), sentences([45] * 4)
    fit(make_model(), tokenizer(texts[:2]).input_ids).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    (tmp_path / "data.txt").write_text("\n".join(texts))
    command("memguard audit model data.txt --out out --report-only")
    report = json.loads((tmp_path / "out" / "report.json").read_text())
    assert [row["verbatim"] for row in report["records"]] == [True, True, False, False]
    assert "gives back 2 of 4" in (tmp_path / "out" / "report.html").read_text()
    command("memguard demo --model model --out demo")
    assert "notes leak" in (tmp_path / "demo" / "index.html").read_text()


def test_simdata_generates_without_torch(install, tmp_path):
    command, names = install("simdata")
    assert names & (OURS | {"torch"}) == {"simdata"}
    command("simdata generate moon --out data --clips 10 --size 16 --frames 8")
    command("simdata check data --out check")
    assert json.loads((tmp_path / "check" / "check.json").read_text())["ok"]
    command("simdata demo --out demo")
    assert "pendulum" in (tmp_path / "demo" / "index.html").read_text()


def test_psvit_and_framecast_run_their_demos(install, tmp_path):
    command, names = install("kernels", "psvit", "framecast")
    assert names & (OURS | {"kernels"}) == {"psvit-kernels", "psvit", "framecast"}
    for package in ("psvit", "framecast"):
        command(f"{package} demo --out {package} --minutes 0.05")
        assert "against" in "".join(p.read_text() for p in (tmp_path / package).rglob("*.html"))


def test_probes_reads_a_treebank_and_runs_its_demo(install, tmp_path):
    command, names = install("probes")
    assert names & OURS == {"probes"}
    for split in ("train", "dev", "test"):
        trees = (f"(S (A {split}{n}) (P (B b{n % 2}) (C c)))\n" for n in range(10))
        (tmp_path / f"{split}.mrg").write_text("".join(trees))
    assert json.loads(command("probes inspect train.mrg --json"))["words"] == 30
    (tmp_path / "vectors.txt").write_text("b0 1 0\nb1 1 0.1\nc 0 1\n")
    splits = "--train train.mrg --dev dev.mrg --test test.mrg"
    command(f"probes ancestors vectors.txt {splits} --cache cache --out out")
    assert "<table" in (tmp_path / "out" / "index.html").read_text()
    save(tiny(), tmp_path / "model")
    command("probes demo --model model --out demo")
    assert "UUAS" in (tmp_path / "demo" / "index.html").read_text()
