"""The output folder and file. tests/test_writing.py tries them under every command."""

import multiprocessing
import os

import pytest

from simdata._common.errors import InputError
from simdata._common.output import OutputFile, OutputFolder, locked

OURS = '{"format_version": 1}'


def folder(path, command="fit", *, overwrite=False, inputs=()):
    results = ("model", "index.html", "fit.json")
    return OutputFolder(path, command, results, inputs=inputs, overwrite=overwrite)


def finish(path, text="page", **options):
    with folder(path, **options) as output:
        output.write({"index.html": text, "fit.json": OURS})


def stop(path):
    with pytest.raises(KeyboardInterrupt), folder(path) as output:  # noqa: PT012
        (output.start() / "checkpoint").write_text("weights")
        raise KeyboardInterrupt


def files(path):
    found = (one for one in path.rglob("*") if one.is_file())
    return {one.relative_to(path).as_posix(): one.read_text() for one in found}


def test_a_finished_run_leaves_its_results_and_nothing_else(tmp_path):
    finish(tmp_path / "a/b")
    assert files(tmp_path) == {"a/b/index.html": "page", "a/b/fit.json": OURS}
    with pytest.raises(InputError, match="is not empty"):
        finish(tmp_path / "a/b")


def test_a_run_that_wrote_nothing_leaves_no_folder(tmp_path):
    with pytest.raises(InputError, match="bad"), folder(tmp_path / "a/b"):
        raise InputError("bad")
    assert os.listdir(tmp_path) == []


def test_overwrite_moves_only_earlier_results(tmp_path):
    finish(tmp_path, "first")
    (tmp_path / "notes.txt").write_text("mine")
    finish(tmp_path, "second", overwrite=True)
    finish(tmp_path, "third", overwrite=True)
    kept = {name: text for name, text in files(tmp_path).items() if text != OURS}
    assert kept == {
        "earlier/1/index.html": "first",
        "earlier/2/index.html": "second",
        "index.html": "third",
        "notes.txt": "mine",
    }


@pytest.mark.parametrize("name", ["index.html", "fit.json", "model/config.json"])
def test_a_users_file_with_a_results_name_is_never_moved(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("{}")
    with pytest.raises(InputError, match="is in the way"):
        finish(tmp_path, overwrite=True)
    assert files(tmp_path) == {name: "{}"}


def test_another_packages_results_of_the_same_name_are_never_moved(tmp_path):
    theirs = '{"format_version": 1, "versions": {\n "psvit": "1", "simdata": "1"}}'
    (tmp_path / "fit.json").write_text(theirs)
    with pytest.raises(InputError, match="is in the way"):
        finish(tmp_path, overwrite=True)
    (tmp_path / "fit.json").write_text(theirs.replace('"psvit": "1", ', ""))
    finish(tmp_path, overwrite=True)
    assert "earlier/1/fit.json" in files(tmp_path)


def test_unfinished_work_resumes_or_moves_aside_and_is_never_deleted(tmp_path):
    stop(tmp_path)
    with pytest.raises(InputError, match="unfinished `simdata fit`"):
        finish(tmp_path, command="other")
    finish(tmp_path, overwrite=True)
    assert files(tmp_path)["earlier/1/.unfinished/checkpoint"] == "weights"
    with folder(tmp_path / "earlier/1") as output:
        (output.start() / "checkpoint").rename(output.work / "model")
    assert files(tmp_path / "earlier/1") == {"model": "weights"}


def test_another_packages_job_of_the_same_name_is_not_resumed(tmp_path):
    stop(tmp_path)
    (tmp_path / ".unfinished/fit.job").write_text("probes")
    with pytest.raises(InputError, match="unfinished `probes fit`"):
        finish(tmp_path)


@pytest.mark.parametrize(
    ("out", "given"),
    [
        ("data", "data"),
        ("data", "data/deep/a.txt"),
        (".", "data"),
        ("alias", "data/deep"),
        ("data", "alias/deep/a.txt"),
        ("links", "links/data"),
        ("data/deep/..", "~/data"),
    ],
)
def test_an_out_that_is_or_holds_an_input_is_refused(tmp_path, monkeypatch, out, given):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("data/deep", "links"):
        os.makedirs(name)
    (tmp_path / "data/deep/a.txt").write_text("mine")
    for link in ("alias", "links/data"):
        os.symlink(tmp_path / "data", link)
    with pytest.raises(InputError, match="the input"):
        finish(out, inputs=[given], overwrite=True)
    os.mkdir("data/report")
    finish("data/report", inputs=[given, None, [1], "", "a\0b", "a sentence " * 999])


def test_a_file_moves_aside_unless_it_is_an_input(tmp_path):
    def write(data, inputs=(), overwrite=True):
        with OutputFile(tmp_path / "a.npy", "predict", inputs=inputs, overwrite=overwrite) as file:
            file.write(data)

    write(b"first")
    for inputs in ([tmp_path / "a.npy"], [tmp_path]):
        with pytest.raises(InputError, match="the input"):
            write(b"lost", inputs)
    with pytest.raises(InputError, match="exists"):
        write(b"lost", overwrite=False)
    write(b"second")
    assert files(tmp_path) == {"a.npy": "second", "earlier/1/a.npy": "first"}


def count(path):
    for _ in range(100):
        with locked(path.parent, wait=60):
            path.write_text(str(int(path.read_text()) + 1))


@pytest.mark.skipif(os.name != "posix", reason="needs fork")
def test_a_lock_whose_file_is_removed_still_admits_one_at_a_time(tmp_path):
    (path := tmp_path / "count").write_text("0")
    fork = multiprocessing.get_context("fork")
    workers = [fork.Process(target=count, args=(path,)) for _ in range(4)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert files(tmp_path) == {"count": "400"}
