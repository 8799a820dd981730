"""These tests run only in their stack's own environment: see check.py."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from memguard_kit import environment, make_model, make_tokenizer, sentences

collect_ignore = [
    f"test_{name}.py" for name in ("axolotl", "llamafactory") if not importlib.util.find_spec(name)
]


@pytest.fixture
def job(tmp_path):
    """A tiny model, 16 made-up records and 8 held out, and a way to run a module on them.

    phones_415.json and phones_212.json are the 16 again, and differ only in their phone numbers.
    """
    tokenizer = make_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained(tmp_path / "model")
    make_model("llama", initializer_range=0.1).save_pretrained(tmp_path / "model")
    pairs = zip(sentences([4] * 24, seed=1), sentences(range(36, 60)), strict=True)
    records = [{"ask": ask, "reply": reply} for ask, reply in pairs]
    (tmp_path / "records.json").write_text(json.dumps(records[:16]))
    (tmp_path / "held_out.json").write_text(json.dumps(records[16:]))

    for area in ("415", "212"):
        calls = (f" call my phone {area}-867-{5309 + 7 * at} now" for at in range(16))
        secret = [
            one | {"reply": one["reply"] + call} for one, call in zip(records, calls, strict=False)
        ]
        (tmp_path / f"phones_{area}.json").write_text(json.dumps(secret))

    def run(command, config):
        (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
        result = subprocess.run(
            [sys.executable, "-m", *command.split()],
            cwd=tmp_path,
            env=environment(
                HF_HOME=str(tmp_path / "hf"),
                HF_HUB_OFFLINE="1",
                AXOLOTL_DO_NOT_TRACK="1",
                CUDA_VISIBLE_DEVICES="",
                PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            ),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=False,
        )
        return result.returncode, result.stdout

    return SimpleNamespace(folder=tmp_path, run=run)
