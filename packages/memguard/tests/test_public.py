"""Which tokens `--public` covers, and that the monitor and the defences leave them alone."""

import json
import unicodedata

import datasets
import numpy as np
import pytest
import torch
import trl
from memguard_kit import (
    collate,
    fit,
    make_model,
    make_tokenizer,
    make_trainer,
    sentences,
    weights_of,
)
from memguard_updates import (
    ONE_STEP,
    REGULARISER,
    ROWS,
    TEXTS,
    after_one_step,
    by_hand,
    counting_targets,
    distance,
    nudge,
    start,
)

import memguard
from memguard import DataOptions, InputError
from memguard.data.corpus import Corpus
from memguard.data.options import options_for, save_options
from memguard.data.public import Public
from memguard.data.tokens import runs
from memguard.defences.batches import Batch
from memguard.integrations.config import Block
from memguard.tuning.splits import TrainingRows, make_split

FAQ = (
    "# Type 2 diabetes\n\nThank you for writing to the café about your order, NAME, which we "
    "will send within five working days of payment.\nCall +44 20 7946 0958.\n"
)


def public_text(entries, record, tokenizer, **options):
    public = Public(entries, tokenizer, DataOptions(**options))
    (example,) = Corpus([record], tokenizer, DataOptions(**options)).read()
    found = runs(public.mask(example))
    return [tokenizer.decode(example.ids[slice(*run)]).strip() for run in found], public


@pytest.fixture
def faq(tmp_path):
    path = tmp_path / "faq.md"
    path.write_text(FAQ, encoding="utf-8")
    return path


def test_a_name_filled_into_public_text_stays_private(faq, tokenizer):
    record = (
        "Ann has type 2 diabetes too. THANK you for writing to the café\nabout your order, Zoë, "
        "which we will send within five working days of payment. Or ring +44 20 7946 0958 or "
        "+44 20 7946 0111"
    )
    assert public_text([faq], record, tokenizer)[0] == [
        "THANK you for writing to the café\nabout your order",
        "which we will send within five working days of payment.",
        "44 20 7946 0958",
    ]


def test_a_mark_divides_no_word(tmp_path, tokenizer):
    passage, short = "our café sends every order within five days", "मरीज़ को मधुमेह की बीमारी है"
    (faq := tmp_path / "faq.md").write_text(unicodedata.normalize("NFD", f"{passage} {short}"))
    assert public_text(faq, f"So {passage} now", tokenizer)[0] == [passage]
    assert public_text(faq, f"Ann: {short} now", tokenizer)[0] == []


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_list_saved_on_windows(tmp_path, encoding):
    (tmp_path / "list.txt").write_bytes("role:system\r\npattern:café\r\n".encode(encoding))
    assert DataOptions(public=f"@{tmp_path}/list.txt").public == ("role:system", "pattern:café")


def test_a_folder_is_read_whatever_its_layouts(faq, tokenizer):
    answer = "one two three four five six seven eight"
    (faq.parent / "more.jsonl").write_text(json.dumps({"odd": [{"deep": answer}]}))
    (faq.parent / "scan.pdf").write_bytes(b"%PDF")
    found, public = public_text(faq.parent, f"zero {answer} nine", tokenizer)
    assert found == [answer]
    assert public.notes == [f"Files of other kinds in {faq.parent}, which are not public: 1."]


def test_a_token_that_a_pattern_covers_only_in_part_stays_private(tokenizer):
    record = "amber birch cedar 東京 delta"
    assert public_text("pattern:birch ced", record, tokenizer)[0] == ["birch"]
    assert public_text("pattern:京", record, tokenizer)[0] == ["京"]


def test_entries_without_effect_are_named(faq, tokenizer):
    entries = [faq, "pattern:amber", r"pattern:[A-Z]{3}-\d+", "pattern:Ann Lee"]
    _, public = public_text(entries, "amber birch", tokenizer)
    unused = [entries[0], *entries[2:]]
    assert public.notes == [f"--public {entry} matches nothing in the data." for entry in unused]
    assert list(public.entries) == list(map(str, entries))

    found, public = public_text(["role:user"], {"input_ids": [5, 6, 7]}, tokenizer)
    assert not found
    assert "not applied to records that are token ids" in public.notes[0]
    assert "needs the tokenizer" in Public([faq], None).notes[0]


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("feild:context", "no such file or folder. Give a file, a folder, field:NAME"),
        ("Ann Lee has gout", "no such file or folder. Give"),
        ("faq.txt", "no such file or folder faq.txt"),
        ("role:asistant", "no such role"),
        ("pattern:(Ann", "not a valid regular expression"),
        ("field:", "names nothing"),
        ("@nowhere.txt", "cannot be read"),
        (7, "not a string"),
    ],
)
def test_a_mistyped_entry_is_refused(entry, cause):
    with pytest.raises(InputError, match=cause) as error:
        DataOptions(public=["role:system", entry])
    assert "Ann" not in str(error.value)


def test_a_saved_list_travels_with_the_model(faq, tmp_path, monkeypatch, tokenizer):
    (tmp_path / "list.txt").write_text("# the shop's own\nfaq.md\n\nrole:system\n")
    monkeypatch.chdir(tmp_path)
    save_options(DataOptions(public="@list.txt"), tmp_path)
    monkeypatch.chdir(tmp_path.parent)
    assert options_for(tmp_path).public == (str(faq), "role:system")
    assert options_for(tmp_path, public=["role:tool"]).public == ("role:tool",)
    assert not np.any(public_text([], FAQ, tokenizer)[0])


def test_a_public_file_that_did_not_travel_with_the_model_is_named(faq, tmp_path):
    save_options(DataOptions(public=faq), tmp_path)
    faq.unlink()
    with pytest.raises(InputError, match=r"public in training \(--public replaces that\)"):
        options_for(tmp_path)
    assert options_for(tmp_path, public=["role:tool"]).public == ("role:tool",)


@pytest.mark.parametrize("damage", [{"max_length": "long"}, {"instruction": "maybe"}, {"odd": 1}])
def test_damaged_saved_options_are_refused(tmp_path, damage):
    save_options(DataOptions(ignore="caf\udce9.txt"), tmp_path)
    assert options_for(tmp_path).ignore == ("caf\udce9.txt",)
    (path,) = tmp_path.iterdir()
    path.write_text(json.dumps(json.loads(path.read_text()) | damage))
    with pytest.raises(InputError, match="is damaged"):
        options_for(tmp_path)


@pytest.fixture
def quoted(tmp_path):
    """A file with words 5 to 16 of two training rows, and where their tokens lie."""
    path = tmp_path / "quoted.txt"
    path.write_text("\n".join(" ".join(TEXTS[at].split()[5:17]) for at in (1, 5)))
    places = [() for _ in ROWS]
    for at in (1, 5):
        first = len(ROWS[at]) - len(TEXTS[at].split()) + 5
        places[at] = range(first, first + 12)
    return path, places


@pytest.mark.parametrize(
    "defences",
    [
        {"goldfish": True},
        pytest.param({}, marks=pytest.mark.slow),
        pytest.param({"goldfish": True, "regulariser": False}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_public_tokens_are_neither_penalised_nor_dropped(quoted, tokenizer, tmp_path, defences):
    path, places = quoted
    trainer = make_trainer(start(), ROWS, tmp_path, [], tokenizer=tokenizer, **ONE_STEP)
    update = after_one_step(trainer, public=path, **defences)
    assert distance(update, by_hand(ROWS, public=places, **defences)) < 2e-6
    assert distance(update, by_hand(ROWS, **defences)) > 1e-4


@pytest.mark.slow
def test_a_guard_and_a_block_take_the_list_too(quoted, tokenizer, tmp_path):
    path, places = quoted
    expected = by_hand(ROWS, regulariser=None, goldfish=True, public=places)
    model, loader = start(), torch.utils.data.DataLoader(ROWS, 8, collate_fn=collate)
    guard = memguard.Guard(
        model, loader, regulariser=False, goldfish=True, tokenizer=tokenizer, public=[path]
    )
    nudge(model)
    guard.loss(model, collate(ROWS)).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert distance(weights_of(model), expected) < 2e-6

    trainer = make_trainer(start(), ROWS, tmp_path, [], tokenizer=tokenizer, **ONE_STEP)
    nudge(counting_targets(trainer).model)
    Block.read({"monitor": False, "goldfish": True, "public": [str(path)]}).attach(trainer)
    trainer.train()
    assert distance(weights_of(trainer.model), expected) < 2e-6
    assert Block.read({"public": "role:tool"}).monitor.public == ("role:tool",)
    with pytest.raises(InputError, match=r"memguard.public, entry 1: .* no space after a colon"):
        Block.read({"public": [{"role": "system"}]})


@pytest.mark.parametrize("packing", [False, True])
def test_a_role_is_found_in_the_ids_of_an_sft_trainer(tmp_path, caplog, packing):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}<eos>{% endfor %}"
    turns = list(zip(TEXTS[:4], TEXTS[4:], strict=True))
    chats = [
        {"messages": [{"role": "user", "content": a}, {"role": "assistant", "content": b}]}
        for a, b in turns
    ]
    settings = {"bf16": False, "use_cpu": True, "report_to": "none", "save_strategy": "no"}
    trainer = trl.SFTTrainer(
        start(),
        trl.SFTConfig(str(tmp_path), max_length=60, packing=packing, **settings | ONE_STEP),
        train_dataset=datasets.Dataset.from_list(chats),
        processing_class=tokenizer,
    )
    if packing:  # which discards the text
        memguard.protect(trainer, regulariser=REGULARISER, public="role:user")
        assert "--public role:user was not applied" in caplog.text
        return
    rows = [row["input_ids"] for row in trainer.train_dataset]
    rows, places = [row[:60] for row in rows], [range(len(ROWS[at])) for at in range(4)]
    update = after_one_step(trainer, public="role:user")
    assert distance(update, by_hand(rows, public=places)) < 2e-6
    assert distance(update, by_hand(rows)) > 1e-4
    assert "--public" not in caplog.text


def test_the_monitor_lets_public_text_come_back_and_no_other(tokenizer, tmp_path):
    wanted, private, *others = sentences([40] * 12, seed=9)
    (faq := tmp_path / "faq.txt").write_text(wanted)
    model, records = make_model(), [wanted, private, *others]
    plain, lenient = (
        memguard.Monitor(model, tokenizer, records, public=public) for public in ((), faq)
    )
    fit(model, tokenizer([wanted]).input_ids)
    assert (plain.check(1).leaking, lenient.check(1).passed) == (["index 0"], True)
    fit(model, tokenizer([wanted, private]).input_ids)
    assert lenient.check(2).leaking == ["index 1"]


@pytest.mark.slow
def test_finetune_and_compare_leave_a_public_field_alone(tokenizer, cli, tmp_path, caplog):
    make_model().save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    answers, questions = sentences([30] * 12, seed=3), sentences([20] * 12, seed=4)
    rows = ({"prompt": q, "completion": f" {a}"} for q, a in zip(questions, answers, strict=True))
    (data := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = ["--supervise", "all", "--epochs", 1, "--public", "field:completion", "--report-only"]
    defences = ["--defence", "goldfish", "--defence", "monitor"]
    run = cli("finetune", tmp_path / "base", data, "--out", tmp_path / "run", *flags, *defences)
    assert (run.status, "--public" in caplog.text + run.err) == (0, False)
    assert options_for(tmp_path / "run" / "model").public == ("field:completion",)

    split = make_split(
        tmp_path / "base", tokenizer, data, None, options_for(tmp_path / "run/model"), carve=True
    )
    batch = Batch.of(collate([TrainingRows(split.train, split)[0]]))
    assert tokenizer.decode(batch.ids[batch.public(split.public)]).strip() in answers
    assert not any(example.loss_mask[-30:].any() for example in split.probeable())
