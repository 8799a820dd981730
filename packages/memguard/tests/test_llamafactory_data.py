"""LLaMA-Factory's data descriptions, and the batches that it makes."""

import json

import pytest
from memguard_descriptions import ENTRIES, write_described
from memguard_kit import collate, make_model
from memguard_updates import ROWS, guard_of
from torch.utils.data import DataLoader

import memguard
from memguard.data.corpus import Corpus
from memguard.data.loaders import CollatedRows


def test_positions_on_several_axes_are_refused_by_name():
    def with_axes(rows):
        batch = collate(rows)
        return batch | {"position_ids": batch["attention_mask"].cumsum(1).expand(4, -1, -1)}

    with pytest.raises(memguard.InputError, match="several axes"):
        guard_of(make_model(), DataLoader(ROWS, collate_fn=with_axes))


def test_packed_rows_with_a_square_mask_filler_and_closing_labels(tokenizer):
    def pack(rows):
        batch = collate([{"input_ids": [5, 6, 7, 8, 9, 3, 4, 0, 0]}])
        batch["labels"][0] = batch["labels"].new_tensor([-100, 6, 0, -100, 9, -100, 4, -100, -100])
        batch["position_ids"] = batch["labels"].new_tensor([[0, 1, 2, 3, 4, 0, 1, 0, 0]])
        if rows == ["square"]:
            document = batch["labels"].new_tensor([1, 1, 1, 1, 1, 2, 2, 0, 0])
            sees = ((document[:, None] == document) & (document > 0)).tril()
            batch["attention_mask"] = (~sees * -1e9)[None, None]
        return batch

    rows = CollatedRows([DataLoader(["square", "flat"], collate_fn=pack)])
    read = Corpus(rows, tokenizer, memguard.DataOptions()).read()
    found = [(one.ids.tolist(), one.ids[one.loss_mask].tolist()) for one in read]
    assert found == [([5, 6, 7, 8, 9], [6, 9]), ([3, 4], [4])] * 2


def texts_of(data, tokenizer, **options):
    corpus = Corpus(data, tokenizer, memguard.DataOptions(supervise="answers", **options))
    return [(tokenizer.decode(e.ids), tokenizer.decode(e.ids[e.loss_mask])) for e in corpus]


@pytest.mark.parametrize(
    ("name", "text", "answers"),
    [
        ("alpaca", "User: amber\nbirch\nAssistant: cedar\n", " cedar"),
        (
            "renamed",
            "System: ice\nUser: fig\nAssistant: jam\nUser: amber\nAssistant: cedar\n",
            " jam cedar",
        ),
        (
            "sharegpt",
            "System: kiln\nUser: lathe\nAssistant: mallet\nUser: nail\nAssistant: oar\n",
            " mallet oar",
        ),
        ("tagged", "User: kiln\nAssistant: lathe\n", " lathe"),
        (
            "openai",
            "System: kiln\ndetailed thinking off\nUser: lathe\nAssistant: mallet\n",
            " mallet",
        ),
    ],
)
def test_a_description_says_what_each_column_holds(tokenizer, tmp_path, name, text, answers):
    folder = write_described(tmp_path / "mes données")
    assert texts_of(f"{folder}:{name}", tokenizer) == [(text, answers)]


def test_several_sets_a_folder_of_files_and_a_set_loaded_by_name(tokenizer, tmp_path):
    (tmp_path / "parts").mkdir()
    for number in (1, 2):
        (tmp_path / "parts" / f"{number}.jsonl").write_text(json.dumps({"body": f"part {number}"}))
    columns = ENTRIES["pretraining"][0]
    write_described(
        tmp_path,
        parts=columns | {"file_name": "parts", "num_samples": 1},
        named=columns | {"hf_hub_url": str(tmp_path / "parts")},
    )
    data = f"{tmp_path / 'dataset_info.json'}:pretraining, parts,named"
    texts = [text for text, _ in texts_of(data, tokenizer)]
    assert sorted(texts) == ["amber birch", "part 1", "part 1", "part 2", "part 2"]
    assert texts_of(f"{tmp_path}:pretraining", tokenizer, text_field="text")[0][0] == "unused"


def test_a_lone_entry_needs_no_name_and_a_data_sets_own_info_is_no_description(cli, tmp_path):
    (tmp_path / "notes.csv").write_text("id,note\n1,amber\n2,birch\n")
    (tmp_path / "other.txt").write_text("cedar")
    entry = {"file_name": "notes.csv", "columns": {"prompt": "note"}, "num_samples": 1}
    (tmp_path / "dataset_info.json").write_text(json.dumps({"notes": entry}), "utf-8-sig")
    summary = json.loads(cli("inspect", tmp_path, "--json").out)
    assert summary["records"] == 2
    assert "drew num_samples" in str(summary["notes"])

    (tmp_path / "notes.csv").unlink()
    (tmp_path / "dataset_info.json").write_text(json.dumps({"features": {"text": {}}}))
    assert json.loads(cli("inspect", tmp_path, "--json").out)["records"] == 1


@pytest.mark.parametrize(
    ("names", "entry", "message"),
    [
        ("", {}, "it has several data sets. Name those"),
        (":alpaca,absent", {}, "it has no 'absent'"),
        (":odd", {"file_name": "absent.json"}, "absent.json does not exist"),
        (":odd", {"formatting": "kto"}, "formatting must be"),
        (":odd", {"columns": ["prompt"]}, "'columns' must be an object"),
        (":odd", {"columns": {"system": "s"}}, "name no text"),
        (":odd", {"columns": {"prompt": "q", "images": "i"}}, "only text"),
        (":odd", {"columns": {"prompt": "q"}}, "the field 'q' is missing. Check odd's columns"),
        (":odd", {"file_name": None, "ms_hub_url": "a/b"}, "only a file_name or hf_hub_url"),
        (":odd", {"formatting": "sharegpt", "tags": {"user_tag": "u"}}, "need a role_tag"),
        (":odd", {"formatting": "sharegpt", "columns": {"messages": "log"}}, "a turn needs"),
    ],
)
def test_a_mistake_in_a_description_is_named(cli, tmp_path, names, entry, message):
    write_described(tmp_path, odd={"file_name": "tagged.json"} | entry)
    result = cli("inspect", f"{tmp_path}{names}")
    assert result.status == 2
    assert message in " ".join(result.err.split())
    assert "kiln" not in result.err
