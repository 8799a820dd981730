"""Planting canaries, and their exposure."""

import json
import math

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from memguard_kit import fit, make_model, sentences

import memguard
from memguard import Canaries, DataOptions, Policy
from memguard.data.corpus import Corpus
from memguard.data.sources import RecordSource

LEAKED, OTHER, *UNSEEN = sentences([30] * 5, seed=50)


def read(path, **options):
    return [record for _, record in RecordSource(path, DataOptions(**options))]


def test_planting_in_strict_parquet_and_in_a_file_a_record(tmp_path):
    columns = [pa.field("id", pa.int32(), nullable=False), ("text", pa.string())]
    schema = pa.schema([*columns, ("tags", pa.map_(pa.string(), pa.string()))])
    rows = [{"id": 1, "text": OTHER, "tags": [("a", "b")]}]
    pq.write_table(pa.Table.from_pylist(rows, schema), tmp_path / "a.parquet")
    (tmp_path / "p" / ".unfinished" / "data").mkdir(parents=True)
    (tmp_path / "p" / ".unfinished" / "data" / "left over.txt").write_text("stale")
    memguard.plant_canaries(tmp_path / "a.parquet", tmp_path / "p", repeats=(2,), each=1)
    assert (read(tmp_path / "p/data")[0], len(read(tmp_path / "p/data"))) == (rows[0], 3)

    (tmp_path / "a.txt").write_text(letter := f"{OTHER}\n\n{LEAKED}")
    options = DataOptions(text_unit="file")
    memguard.plant_canaries(
        tmp_path / "a.txt", tmp_path / "t", options=options, repeats=(2,), each=1
    )
    planted = read(tmp_path / "t/data", text_unit="file")
    assert (planted.count(letter), len(planted)) == (1, 3)


TURNS = [{"from": "human", "value": "private"}, {"from": "gpt", "value": "private too"}]


@pytest.mark.parametrize(
    "record",
    [
        "private",
        {"Text": "private", "age": 41, "name": "private"},
        {"prompt": "private", "completion": "private"},
        {"instruction": "private", "input": "private", "output": "private"},
        {"messages": [{"role": "assistant", "content": "private"}]},
        {"conversations": TURNS},
        {"conversations": json.dumps(TURNS)},
        TURNS,
    ],
)
def test_canaries_take_the_datas_layout_and_none_of_its_content(tokenizer, tmp_path, record):
    canaries = memguard.plant_canaries([record] * 5, tmp_path, repeats=(1, 3), each=2)
    planted = read(tmp_path / "data")
    assert (len(planted), planted.count(record)) == (13, 5)
    assert "private" not in (tmp_path / "canaries.json").read_text()
    assert Canaries.from_file(tmp_path) == canaries

    examples = Corpus(tmp_path / "data", tokenizer, DataOptions())
    taught = [tokenizer.decode(example.ids[example.loss_mask]) for example in examples]
    for code, repeats in canaries.repeats.items():
        assert sum(" ".join(f"{code:06}") in text for text in taught) == repeats


def test_exposure_equals_full_enumeration(tokenizer, cli, tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(UNSEEN))
    flags = ["--digits", 2, "--repeats", 1, "--repeats", 6, "--each", 1]
    assert cli("plant", tmp_path / "a.txt", "--out", tmp_path / "p", *flags).status == 0
    data, canaries = tmp_path / "p" / "data", Canaries.from_file(tmp_path / "p")
    model = fit(make_model(), tokenizer(read(data)).input_ids, steps=60)

    def likelihood(code):
        ids = torch.tensor([tokenizer(canaries.filled(code)).input_ids[:-1]])
        return -model(ids, labels=ids).loss.item() * (ids.numel() - 1)

    scores = list(map(likelihood, range(100)))
    ranks = [sum(score >= scores[code] for score in scores) for code in canaries.repeats]
    report = memguard.audit(
        model, tokenizer, data, canaries=canaries, policy=Policy(max_verbatim=100, max_exposure=6)
    )
    assert [c.bits for c in report.canaries] == pytest.approx([math.log2(100 / r) for r in ranks])
    assert ranks[0] > ranks[1] > ranks[2] == 1
    assert (report.gate.status, report.summary.records) == ("fail", 3)

    few = Canaries.from_file(tmp_path / "p", rivals=15)
    report = memguard.audit(
        model, tokenizer, data, canaries=few, policy=Policy(max_verbatim=100, max_exposure=6)
    )
    assert (report.canaries[2].bits, report.canaries[2].at_least) == (4, True)
    assert report.gate.status == "inconclusive"
