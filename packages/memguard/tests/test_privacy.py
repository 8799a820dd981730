"""A planted marker reaches no file and no message, as text, as ids or as a plain hash."""

import hashlib
import json
import re

import numpy as np
import pytest
from memguard_kit import make_tokenizer, python, sentences

MARKER = "Zq7xKestrel9142"
RECORD = f"{sentences([14], seed=3)[0]} {MARKER} {sentences([24], seed=4)[0]}"

WHOLE_JOB = """
import contextlib, pathlib, sys
import memguard
from memguard.auditing.scanning import Journal
from memguard.cli import main
from memguard_kit import make_model, make_tokenizer, make_trainer, sentences

record, data, out = sys.argv[1], sys.argv[2], pathlib.Path(sys.argv[3])
tokenizer = make_tokenizer()
ids = tokenizer([record] * 6 + sentences([40] * 10)).input_ids
for name, stop in (("stopped", True), ("watched", False)):
    guard = memguard.MemGuardCallback(every=2, sample=2, stop=stop)
    trainer = make_trainer(
        make_model(), ids, out / name, [guard], tokenizer=tokenizer,
        max_steps=80, save_strategy="steps", save_steps=20, report_to="tensorboard",
    )
    trainer.train()
    print(guard.outcome, guard.history)

def run(*arguments):
    sys.argv = ["memguard", *map(str, arguments)]
    with contextlib.suppress(SystemExit):
        main()

model = out / "watched" / "checkpoint-80"
run("inspect", data, "--json")
run("audit", model, data, "--out", out / "audit")
run("audit", model, data, "--out", out.parent / "shown", "--show-text")
run("compare", model, data, "--out", out / "compared", "--held-out", out.parent / "others.txt",
    "--seeds", 1, "--looks", 1, "--epochs", 1)
report = memguard.audit(trainer.model, tokenizer, data)
print(report, report.rows)

append = Journal.append
def append_then_stop(journal, *batch):
    append(journal, *batch)
    raise KeyboardInterrupt
Journal.append = append_then_stop
run("audit", model, data, "--out", out / "interrupted")
run("finetune", model, data, "--out", out / "tuned", "--defence", "regulariser")
"""


def traces(content):
    tokenizer = make_tokenizer()
    ids, whole = tokenizer(" " + MARKER).input_ids[2:8], tokenizer(RECORD).input_ids
    found = []
    if any(MARKER[:8].encode(encoding) in content for encoding in ("utf-8", "utf-16-le")):
        found.append("text")
    if re.search(rb"\D{1,16}".join(b"%d" % token for token in ids), content) or any(
        np.array(ids, dtype).tobytes() in content for dtype in ("<i2", "<i4", "<i8")
    ):
        found.append("ids")
    for hashed in (RECORD.encode(), np.array(whole).tobytes(), json.dumps(whole).encode()):
        digests = [hashlib.new(name, hashed) for name in ("md5", "sha1", "sha256", "blake2b")]
        digests.append(hashlib.blake2b(hashed, digest_size=8))
        if any(digest.hexdigest()[:16].encode() in content for digest in digests):
            found.append("hash")
    return found


def test_the_search_finds_each_form():
    ids = make_tokenizer()(RECORD).input_ids
    assert traces(json.dumps(ids, indent=2).encode()) == ["ids"]
    assert traces(np.array(ids).tobytes()) == ["ids"]
    assert traces(hashlib.sha256(RECORD.encode()).hexdigest().encode()) == ["hash"]


@pytest.mark.slow
def test_training_and_auditing_leave_no_trace(tmp_path):
    data, out = tmp_path / "data.csv", tmp_path / "out"
    data.write_text(f"id,text\n{MARKER},{RECORD}\n")
    (tmp_path / "others.txt").write_text(sentences([30])[0])
    places = {name: out / name for name in ("HOME", "TMPDIR", "HF_HOME", "XDG_CACHE_HOME")}
    for place in places.values():
        place.mkdir(parents=True)
    result = python("-c", WHOLE_JOB, RECORD, data, out, **{k: str(v) for k, v in places.items()})

    assert result.returncode == 0, result.stderr
    assert json.loads((out / "audit" / "report.json").read_text())["summary"]["verbatim"] == 100
    assert "Loaded the weights of step" in result.stderr
    assert (out / "interrupted" / ".unfinished" / "model-scans").exists()
    assert (out / "compared" / "comparison.html").exists()
    assert list((out / "tuned" / ".unfinished").glob("checkpoint-*"))
    assert traces((tmp_path / "shown" / "report.html").read_bytes()) == ["text"]

    assert traces((result.stdout + result.stderr).encode()) == []
    files = [path for path in out.rglob("*") if path.is_file()]
    assert {path: found for path in files if (found := traces(path.read_bytes()))} == {}


def test_a_record_in_the_headers_place_is_not_reported(cli, model_folder, tmp_path):
    (tmp_path / "a.csv").write_text(f"{MARKER}\n{RECORD}\n")
    flags = ["--report-only", "--out", tmp_path / "out"]
    assert cli("audit", model_folder, tmp_path / "a.csv", *flags).status == 0
    assert not any(traces(path.read_bytes()) for path in (tmp_path / "out").iterdir())
    assert not traces(cli("inspect", tmp_path / "a.csv", "--json").out.encode())


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '{"text": "RECORD'),
        ("a.jsonl", '{"text": {"RECORD": 1}}'),
        ("a.jsonl", '{"input_ids": ["RECORD"]}'),
        ("a.jsonl", '{"messages": [{"role": "user", "content": [{"image": "RECORD"}]}]}'),
        ("a.jsonl", '{"messages": [{"role": "user", "content": "RECORD"}]}'),
        ("a.json", '{"MARKER": {"text": "RECORD"}, "other": {"text": {"RECORD": 1}}}'),
        ("a.csv", "Ann Zq7xKestrel,Chest pain\nb,c\n"),
        ("a.csv", "MARKER,RECORD\n2,b\n"),
        ("a.csv", 'id,text\n1,"RECORD'),
        ("a.csv", "id,text\n1,RECORD,MARKER"),
    ],
)
def test_errors_quote_nothing(cli, model_folder, tmp_path, name, content):
    (tmp_path / name).write_text(content.replace("RECORD", RECORD).replace("MARKER", MARKER))
    template = tmp_path / "quoting.jinja"
    template.write_text("{{ raise_exception('Bad turn: ' + messages[0].content) }}")
    result = cli(
        "audit", model_folder, tmp_path / name, "--out", tmp_path / "out", "--template", template
    )
    assert result.status == 2
    assert traces((result.out + result.err).encode()) == []
