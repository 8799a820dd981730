"""The YAML block and LLaMA-Factory's data descriptions. tests/stacks runs the real frameworks."""

import json

import pytest
import yaml
from memguard_descriptions import ENTRIES, write_described
from memguard_kit import Crash, collate, make_model, make_trainer
from memguard_updates import ONE_STEP, ROWS, by_hand, counting_targets, distance, nudge, start
from torch.utils.data import DataLoader
from transformers import TrainerCallback

import memguard
from memguard.data.corpus import Corpus
from memguard.data.loaders import CollatedRows
from memguard.integrations.block import Block


def block(text):
    return Block.read(yaml.safe_load(text))


def test_a_block_gives_the_settings_that_python_would():
    assert (block("").monitor.settings, bool(block("").choice)) == (
        memguard.MonitorSettings(),
        False,
    )
    assert not block("false")
    read = block("""
        monitor: {every: 7, stop: false, rule: thesis, max_ngram: 30}
        regulariser: {scale: probability, threshold: 2e-2}
        goldfish: true
        base: copy
    """)
    rule = memguard.ThesisRule(max_ngram=30)
    assert read.monitor.settings == memguard.MonitorSettings(every=7, stop=False, rule=rule)
    assert read.choice.regulariser == memguard.Regulariser.thesis(threshold=0.02)
    assert (read.choice.goldfish, read.base) == (memguard.Goldfish(), "copy")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[monitor]", "must be true, false, or a block"),
        ("regularizer: true", "no setting 'regularizer'. It has: monitor, regulariser"),
        ("goldfish:", "memguard.goldfish must be true, false"),
        ("goldfish: {h: 3}", "memguard.goldfish has no setting 'h'"),
        ("goldfish: {k: 1}", "k of 2 or more"),
        ("monitor: {every: true}", "every must be a whole number"),
        ("monitor: {stop: 'false'}", "stop must be true or false"),
        ("monitor: {rule: strict}", "excess or thesis"),
        ("monitor: {rule: thesis, max_share: 1}", "belongs to the excess rule"),
        ("regulariser: {strength: high}", "strength must be a number"),
        ("regulariser: {sizes: 8}", "sizes must be a list"),
        ("base: disk", "base must be one of"),
    ],
)
def test_a_mistake_in_the_block_is_named(text, message):
    with pytest.raises(memguard.InputError, match=message):
        block(text)


def test_the_base_is_the_model_as_it_is_when_training_starts(tmp_path):
    class Nudge(TrainerCallback):
        def on_train_begin(self, *args, model, **kwargs):
            nudge(model)

    trainer = make_trainer(make_model("llama", seed=5), ROWS, tmp_path, [Nudge()], **ONE_STEP)
    block("""
        monitor: false
        regulariser: {sizes: [3, 5], threshold: 1e-4, strength: 30, two_sided: true}
    """).attach(counting_targets(trainer))
    trainer.model.load_state_dict(start().state_dict())
    trainer.train()
    assert distance(by_hand(ROWS), trainer.model.state_dict()) < 2e-6


def test_an_interrupted_run_has_no_outcome(tmp_path):
    read = block("")
    trainer = make_trainer(make_model(), ROWS, tmp_path, [read.monitor, Crash(1)])
    read.attach(trainer)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert json.loads((tmp_path / "_memguard" / "monitor.json").read_text())["outcome"] is None


@pytest.mark.parametrize("saves", [False, True], ids=["plain", "a-callback-saves"])
def test_a_run_with_no_weights_that_passed_exits_with_a_status_of_its_own(tmp_path, saves):
    class Convert(TrainerCallback):
        def on_train_end(self, *args, model, **kwargs):
            model.save_pretrained(tmp_path)

    def run(text):
        read = block(text)
        callbacks = [read.monitor, *[Convert()] * saves]
        trainer = make_trainer(make_model(), ROWS, tmp_path, callbacks, max_steps=60)
        read.attach(trainer)
        trainer.train()
        return read.monitor.outcome

    with pytest.raises(SystemExit, match=r"^4$"):
        run("monitor: {every: 60}")
    assert not list(tmp_path.glob("*.safetensors"))
    assert not run("monitor: {every: 60, stop: false}").passed


def test_a_trainer_that_never_calls_the_monitor_does_not_end_quietly(tmp_path):
    trainer = make_trainer(make_model(), ROWS, tmp_path, [], max_steps=1)
    block("").attach(trainer)
    with pytest.raises(memguard.InputError, match="never called the monitor"):
        trainer.train()


def test_positions_on_several_axes_are_refused_by_name():
    def with_axes(rows):
        batch = collate(rows)
        return batch | {"position_ids": batch["attention_mask"].cumsum(1).expand(4, -1, -1)}

    with pytest.raises(memguard.InputError, match="several axes"):
        memguard.Guard(make_model(), DataLoader(ROWS, collate_fn=with_axes))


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
    found = [(one.ids.tolist(), one.ids[one.supervised].tolist()) for one in read]
    assert found == [([5, 6, 7, 8, 9], [6, 9]), ([3, 4], [4])] * 2


def texts_of(data, tokenizer, **options):
    corpus = Corpus(data, tokenizer, memguard.DataOptions(supervise="answers", **options))
    return [(tokenizer.decode(e.ids), tokenizer.decode(e.ids[e.supervised])) for e in corpus]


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
