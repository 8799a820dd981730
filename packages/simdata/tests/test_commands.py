import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

import simdata
from simdata.cli import main
from simdata.reports.pictures import contact_sheet

EXAMPLE = Path(__file__).parents[1] / "examples/double_pendulum.py"
SMALL = "--clips 10 --frames 6 --size 16 --workers 1"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(command):
        monkeypatch.setattr(sys, "argv", ["simdata", *shlex.split(command)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run


def test_a_preview_may_go_to_a_folder_named_after_its_system(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert all(path.exists() for path in simdata.preview("moon", "moon", clips=1))


def test_a_set_under_the_home_folder_is_read_where_it_was_written(run, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert run(f"generate moon --out ~/set {SMALL}")[0] == 0
    assert simdata.check("~/set").ok
    assert len(simdata.ClipDataset("~/set")) == 8


def test_generate_check_and_preview(run):
    code, out, errors = run(f"generate moon --out '<b>[red]' {SMALL} --range mass=80:90")
    assert (code, errors) == (0, "")
    assert "8 train, 1 val, 1 test, 1 ood" in out
    assert run("check '<b>[red]' --out report")[0] == 0
    report = json.loads(Path("report/check.json").read_text())
    assert sum(report["histograms"]["mass"]["counts"]["train"]) == 8
    assert "&lt;b&gt;[red]" in Path("report/index.html").read_text()
    assert run("preview '<b>[red]' --out look --clips 2")[0] == 0
    assert Image.open("look/preview.gif").n_frames == 6
    assert run("preview '<b>[red]' --out look")[0] == 2

    os.truncate("<b>[red]/val-00000.h5", 999)
    code, _, errors = run("check '<b>[red]'")
    assert (code, "val-00000.h5 is truncated" in errors) == (2, True)


def test_an_mp4_of_fields_at_an_odd_size(run):
    assert run("preview wave --fields --frames 5 --size 257 --clips 1 --out w.mp4")[0] == 0
    with av.open("w.mp4") as video:
        assert [frame.height for frame in video.decode(video=0)] == [258] * 5
    first = Path("w.png").read_bytes()
    again = "preview moon --frames 2 --size 8 --clips 1 --overwrite --out"
    assert "w.png is in the way" in run(f"{again} w.gif")[2]
    assert run(f"{again} w.mp4")[0] == 0
    assert Path("earlier/1/w.png").read_bytes() == first != Path("w.png").read_bytes()


def test_the_contact_sheet_marks_the_true_position(tmp_path):
    clip = simdata.Simulator("balls2d", frames=1, size=64, ranges={"count": 1}).clip()
    (tmp_path / "sheet.png").write_bytes(contact_sheet([clip]))
    sheet = np.asarray(Image.open(tmp_path / "sheet.png"), float)[-260:-4]
    green = np.maximum(sheet[..., 1] - sheet[..., 0], 0)
    centre = [green.sum(axis) @ (np.arange(256) + 0.5) / green.sum() for axis in (0, 1)]
    np.testing.assert_allclose(centre, 4 * clip.positions[0, 0], atol=0.5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("pendlum", "Did you mean pendulum"),
        ("pendulum --range gravity=5:2", "is empty"),
        ("pendulum --range gravity=nan:2", "finite"),
        ("pendulum --range gravity=-1:2", "must lie within"),
        ("pendulum --range gravity=1,2", "LOW:HIGH"),
        ("pendulum --range gravty=1:2", "Did you mean gravity"),
        ("pendulum --range gravity=0:8", "overlaps its held-out range"),
        ("pendulum --range gravity=7", "overlaps its held-out range"),
        ("pendulum --range length=1.19", "refused 10,000 draws"),
        ("pendulum --set gravity=3", "--range gravity"),
        ("pendulum --set substeps=0", "substeps must lie"),
        ("pendulum --set substeps=many", "whole number"),
        ("pendulum --set frame_interval=3", "unstable"),
        ("roller --set frame_interval=5 --set substeps=1", "unstable"),
        ("fluid --set substeps=1 --range speed=9", "unstable"),
        ("gray-scott --set frame_interval=900", "unstable"),
        ("wave --range radius=0.006", "resolution"),
        ("pendulum --fields", "has no fields"),
        ("pendulum --labels", "no pendulum setting 'labels'"),
        ("pendulum --size 0", "size must be"),
        ("pendulum --size big", "PX or HxW"),
        ("pendulum --size 4096", "at most"),
        ("pendulum --clips 0", "clips must be"),
        ("pendulum --seed -1", "seed must be"),
        ("pendulum --shard 4/4", "count from 0"),
        ("balls2d --range count=1.5", "whole numbers"),
        ("balls2d --range count=30 --range radius=0.2", "do not fit"),
        ("balls2d --ood-clips 3", "--ood-range"),
        ("moving-mnist", "--digits"),
        ("moving-mnist --digits nowhere", "cannot read"),
        ("mine.py", "no such file"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(run, arguments, message):
    code, out, errors = run(f"generate --out out {SMALL} {arguments}")
    assert (code, out, errors.count("\n")) == (2, "", 1)
    assert message in errors
    assert not Path("out").exists()


def test_a_folder_of_other_things_is_left_alone(run):
    Path("notes.txt").write_text("mine")
    assert "not empty" in run(f"generate moon --out . {SMALL}")[2]
    assert "cannot write there" in run(f"generate moon --out notes.txt {SMALL}")[2]
    assert os.listdir() == ["notes.txt"]


def test_a_users_system_runs_in_workers_and_is_known_by_its_source(run):
    shutil.copy(EXAMPLE, "my double.py")
    command = f"generate 'my double.py' --out out {SMALL} --workers 2"
    assert run(command)[0] == 0
    report = simdata.check("out")
    assert report.ok
    assert report.errors["energy"]["worst"] < 1e-6
    clip = simdata.ClipDataset("out", "ood").clip(0)
    rods = np.linalg.norm(clip.positions[:, 1] - clip.positions[:, 0], axis=1)
    np.testing.assert_allclose(rods, 16 / 4.6, rtol=1e-5)
    Path("my double.py").write_text(EXAMPLE.read_text().replace("0.2)", "0.3)"))
    assert "settings.source was" in run(command)[2]


def test_help_loads_nothing_heavy():
    code = (
        "import sys, simdata.cli; print({'torch', 'matplotlib', 'av', 'joblib'} & set(sys.modules))"
    )
    environment = os.environ | {"PYTHONPATH": str(Path(simdata.__file__).parents[1])}
    assert (
        subprocess.check_output([sys.executable, "-c", code], env=environment).strip() == b"set()"
    )


@pytest.mark.very_slow
def test_the_demo_starts_again_after_a_stop_but_not_over_its_results(run, monkeypatch):
    def stop(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("simdata.demo.examine", stop)
        assert run("demo --out demo")[0] == 130
    assert run("demo --out demo")[0] == 0
    assert run("demo --out demo")[0] == 2
    assert "9 of 9 systems" in Path("demo/index.html").read_text()
