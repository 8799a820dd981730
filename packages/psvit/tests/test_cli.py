import errno
import io
import itertools
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import av
import huggingface_hub
import numpy as np
import psvit_kit as kit
import pytest
import torch
from PIL import Image, ImageSequence

import psvit
from psvit.checkpoint import read_tensors, write_tensors
from psvit.cli import main


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    np.save(folder / "<b>[red] clips.npy", kit.drifting(12, 20))
    psvit.train(folder / "<b>[red] clips.npy", folder / "run", **kit.QUICK, steps=10)
    shutil.copy(folder / "<b>[red] clips.npy", folder / "clips.npy")
    return folder


@pytest.fixture
def run(trained, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(trained, tmp_path / "work"))

    def run(command):
        monkeypatch.setattr(sys, "argv", ["psvit", *shlex.split(command)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run


def test_without_true_positions_the_rest_stands(run):
    code, out, _ = run("evaluate run '<b>[red] clips.npy' --out report")
    metrics = json.loads(Path("report/metrics.json").read_text())
    assert (code, "no true positions" in out, "divergence" in metrics) == (0, True, False)
    assert [len(metrics[name]) for name in ("ssim", "psnr", "l1")] == [17] * 3
    assert (metrics["clips"], metrics["training"]["steps"]) == (1, 10)
    assert "&lt;b&gt;[red]" in Path("report/index.html").read_text()
    assert "not empty" in run("evaluate run clips.npy --out report")[2]


def test_predict_continues_the_end_of_a_video(run):
    for name in ("new.npy", "new.gif", "films/new.mp4"):
        assert run(f"predict run clips.npy --clip 2 --steps 4 --out {name}")[0] == 0
    context = torch.tensor(np.load("clips.npy")[2:3, -3:]) / 255
    np.testing.assert_allclose(np.load("new.npy"), psvit.load("run").rollout(context, 4)[0])
    with Image.open("new.gif") as film:
        corners = [frame.convert("RGB").getpixel((0, 0)) for frame in ImageSequence.Iterator(film)]
    assert film.size == (256, 256)
    assert [red > blue + 99 for red, _, blue in corners[:4]] == [False, False, False, True]
    with av.open("films/new.mp4") as film:
        assert sum(1 for _ in film.decode(video=0)) == 7


def test_a_prediction_in_the_runs_folder_can_be_made_again(run):
    for flag in ("", "--overwrite"):
        assert run(f"predict run clips.npy --steps 1 --out run/new.npy {flag}")[0] == 0
    assert os.path.exists("run/earlier/1/new.npy")


def test_an_export_moves_loads_by_hub_name_and_fine_tunes_at_another_size(run, monkeypatch):
    original = psvit.load("run").state_dict()
    assert run("export run --out exported")[0] == 0
    shutil.rmtree("run")
    os.rename("exported", "moved")
    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", lambda name, **_: {"team/model": "moved"}[name]
    )
    torch.testing.assert_close(psvit.load("team/model").state_dict(), original)
    assert (
        run("train clips.npy --init team/model --size 32x24 --steps 1 --lr 1e-9 --out tuned")[0]
        == 0
    )
    tuned = psvit.load("tuned")
    assert tuned.config.size == (32, 24)
    torch.testing.assert_close(tuned.head.weight, original["head.weight"])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_toml_file_with_flags_on_top(run, encoding):
    Path("setups").mkdir()
    model = "\r\n".join(f"{name} = {value!r}" for name, value in kit.SMALL.items())
    text = (
        f'data = "../clips.npy"\r\nout = "é"\r\nminutes = 9\r\nBatch-Size = 2\r\n[model]\r\n{model}'
    )
    Path("setups/run.toml").write_bytes(text.encode(encoding))
    assert run("train setups/run.toml --steps 2 --set layout=LS+LT")[0] == 0
    stored = json.loads(Path("setups/é/run.json").read_text())
    assert (stored["steps"], stored["recipe"]["batch_size"]) == (2, 2)
    assert (stored["model"]["width"], stored["model"]["layout"]) == (16, "LS+LT")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train clips.npy --context 40", "shorter than the context"),
        ("train clips.npy --size 20x20", "Use multiples of 8"),
        ("train clips.npy --size large", "PX or HxW"),
        ("train clips.npy --loss perceptual", "loss must be one of"),
        ("train clips.npy --preset huge", "no preset 'huge'"),
        ("train clips.npy --steps 2 --minutes 1", "one of steps, minutes"),
        ("train clips.npy --steps 0", "steps must be above 0"),
        ("train clips.npy --set widht=3", "Did you mean width"),
        ("train clips.npy --set merges=-1", "merges must be from 0"),
        ("train clips.npy --batch-size 8 --accumulation 3", "multiple of 3"),
        ("train clips.npy --device abacus", "Device 'abacus' cannot be used"),
        ("train clips.npy --init run --set width=32", "does not fit"),
        ("train broken.mp4", "broken.mp4 is corrupt"),
        ("train nowhere", "no such file"),
        ("train run", "holds no clips"),
        ("train nan.npy --context 3", "holds NaN"),
        ("evaluate run colour.mp4", "has 3 channels, and the model takes 1"),
        ("evaluate run nan.npy", "float fields"),
        ("evaluate run clips.npy --split ood", "no split 'ood'. Choose from: val, test, all."),
        ("evaluate run colour.mp4 --fps 0", "fps must be above 0"),
        ("train clips.npy --set context=3 --set ffn_dim=9999999999999", "Out of memory"),
        ("evaluate run clips.npy --i3d clips.npy", "not a TorchScript I3D"),
        ("evaluate . clips.npy", "not a psvit run"),
        ("predict run clips.npy --clip 99", "no clip 99"),
        ("predict run clips.npy --actions clips.npy", "takes no actions"),
        ("probe run clips.npy", "stores no parameters"),
        ("probe run set --parameter rat", "Did you mean rate"),
        ("probe run set --start 30", "33 frames are needed"),
        ("probe run set --seed -1", "seed must be from 0"),
        ("probe run set", "needs 10 train clips"),
        ("inspect run clips.npy --clip 9", "no clip 9"),
        ("intervene run clips.npy --off registers", "has no registers"),
        ("intervene run clips.npy --off middle.0.time:2", "no part 'middle.0.time:2'"),
        ("intervene run clips.npy --parameter rate", "stores no parameters"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_nothing(run, command, message):
    Path("broken.mp4").write_bytes(b"not a film" * 99)
    kit.write_video(Path("colour.mp4"), kit.numbered(9))
    np.save("nan.npy", np.where(kit.drifting(6, 8)[:, :, 0] > 99, np.inf, 0))
    kit.write_set(Path("set"), {"train": 3, "val": 2, "test": 2})
    code, out, errors = run(f"{command} --out out")
    assert (code, out, errors.count("psvit:")) == (2, "", 1)
    assert message in errors
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("command", "notes"),
    [
        ("inspect", ["no registers", "Heads are not ranked"]),
        ("intervene", ["no registers", "Steering is left out. This data stores no parameters"]),
    ],
)
def test_an_analysis_says_what_the_run_and_the_data_lack(run, caplog, command, notes):
    assert run(f"{command} run '<b>[red] clips.npy' --out report")[0] == 0
    assert all(words in caplog.text for words in notes)
    assert "<b>" not in Path("report/index.html").read_text()


def test_missing_weights_and_newer_formats_are_refused(run):
    weights, _ = read_tensors(Path("run/model.safetensors"))
    del weights["head.bias"]
    write_tensors(Path("run/model.safetensors"), weights, {})
    assert "head.bias is missing" in run("export run --out out")[2]
    Path("run/config.json").write_text('{"format_version": 2}')
    assert "format_version 2" in run("export run --out out")[2]


@pytest.mark.parametrize("command", ["evaluate run clips.npy", "export run"])
def test_a_full_disk_leaves_earlier_results_and_no_half_of_new_ones(run, monkeypatch, command):
    def contents(folder):
        return {path.name: path.read_bytes() for path in Path(folder).iterdir()}

    def full_at_the_second_file(_):
        if next(written) % 2:
            raise OSError(errno.ENOSPC, "No space left on device")

    assert run(f"{command} --out old")[0] == 0
    before, written = contents("old"), itertools.count()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full_at_the_second_file)
        for out in ("old --overwrite", "new"):
            code, _, errors = run(f"{command} --out {out}")
            assert (code, "No space left" in errors) == (2, True)
    assert (contents("old"), Path("new").exists()) == (before, False)
    assert run(f"{command} --out new")[0] == 0


def test_a_terminal_that_lacks_a_character_still_gets_the_results(run, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    assert run("export run --out é")[0] == 0
    assert sys.stdout.buffer.getvalue().strip() == rb"\xe9"


def test_help_does_not_load_torch():
    code = "import sys, psvit.cli; print('torch' in sys.modules)"
    assert (
        subprocess.check_output([sys.executable, "-c", code], env=kit.ENVIRONMENT).strip()
        == b"False"
    )


@pytest.mark.very_slow
def test_the_demo_beats_its_baselines(run):
    assert run("demo --out demo")[0] == 0
    curves = json.loads(Path("demo/metrics.json").read_text())["divergence"]
    assert curves["model"][-1] < min(curves["copy_last"][-1], curves["constant_velocity"][-1])


@pytest.mark.slow
def test_flags_choose_the_fields_and_the_borders(run):
    data = kit.weather(40)
    data.assign(height=data.msl[0].drop_vars("time")).to_netcdf("a.nc")
    flags = " ".join(kit.flags(kit.QUICK | {"steps": 2, "workers": 1}))
    command = f"train a.nc --out sst --fields t2m --constants= --periodic none {flags}"
    assert [run(command)[0] for _ in range(2)] == [0, 0]
    config = psvit.load("sst").config
    assert (config.fields, config.constants, config.periodic) == (("t2m",), (), "none")
    code, _, errors = run(f"train a.nc --out other --fields t2m,wind {flags}")
    assert (code, "has no field wind" in errors) == (2, True)
