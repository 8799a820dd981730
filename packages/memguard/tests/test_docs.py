"""The commands in the gate's manual run as they are written."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from memguard_kit import make_model, sentences

import memguard

PAGE = Path(__file__).parents[3] / "docs" / "memguard" / "gate.md"


@pytest.mark.skipif(not PAGE.exists(), reason="needs the repository's docs")
def test_the_gates_examples(cli, model_folder, tokenizer, texts, data_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("runs/model", "MODEL"):
        shutil.copytree(model_folder, name)
    make_model().save_pretrained("EleutherAI/pythia-160m")
    shutil.copy(data_file, "train.jsonl")
    Path("test.jsonl").write_text("".join(f'"{text}"\n' for text in sentences([30] * 3, seed=9)))
    blocks = {
        kind: re.findall(f"```{kind}\n(.*?)```", PAGE.read_text(), re.S)
        for kind in ("bash", "python", "toml")
    }

    lines = "".join(blocks["bash"]).replace("\\\n", "").splitlines()
    statuses = [cli(*shlex.split(line, comments=True)[1:]).status for line in lines]
    assert statuses == [1, 1, 0, 1]

    Path("policy.toml").write_text(*blocks["toml"])
    assert memguard.Policy.from_file("policy.toml").max_sampled == 2
    names = {"memguard": memguard, "tokenizer": tokenizer, "records": texts, "unseen": "test.jsonl"}
    names |= {"model": memguard.load_model("MODEL"), "base": make_model()}
    exec(*blocks["python"], names)
    assert names["report"].gate.status == "fail"
