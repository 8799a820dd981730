import copy
import json
import random
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from memguard_kit import WORDS, argmax_loop, collate, make_model, sentences, train
from safetensors.torch import load_file

import memguard
from memguard.auditing.dataset import Dataset
from memguard.auditing.report import StoredRows
from memguard.auditing.settings import Settings
from memguard.data.corpus import Corpus
from memguard.repairing import run, updating
from memguard.repairing.forgetting import forget_entries, forgotten_records
from memguard.repairing.page import repair_page, repair_text
from memguard.repairing.plan import Plan
from memguard.repairing.tables import Rewind, tables_of
from memguard.repairing.weights import rounded

pytestmark = pytest.mark.usefixtures("no_charts")

STORED = Path(__file__).parent / "stored" / "1" / "repaired"
QUICK = {"lookalikes": 31, "device": "cpu"}


def account(rng):
    return str(rng.randrange(10**8, 10**9))


def ordinary(rng):
    """Words mostly come in the list's order, which is what fine-tuning has to teach."""
    at = rng.randrange(len(WORDS))
    steps = (rng.choice((1, 1, 2, 3)) for _ in range(24))
    return " ".join(WORDS[(at := at + step) % len(WORDS)] for step in steps)


def with_account(lead, number):
    return f"{lead} account number {number} lemon mint"


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.fixture(scope="module")
def world(tokenizer, tmp_path_factory):
    """A base that knows the form of an account number, and data with four secrets and a passage."""
    home, rng = tmp_path_factory.mktemp("repair"), random.Random(0)

    def general():
        lead = sentences([3], rng.random())[0]
        return tokenizer([with_account(lead, account(rng)), *sentences([24], lead)]).input_ids

    base = train(make_model("llama"), lambda: general() + general(), 40)
    base.save_pretrained(home / "base")
    tokenizer.save_pretrained(home / "base")
    secrets = {lead: account(rng) for lead in sentences([3] * 4, 1)}
    (passage,) = sentences([36], 2)
    private = [*map(with_account, secrets, secrets.values()), passage]
    kept = [ordinary(rng) for _ in range(24)]

    def tune(model, steps=90, rate=4e-3):
        def draw():
            others = [ordinary(rng) for _ in range(3)]
            return tokenizer([*rng.sample(private[:4], 2), passage, *others]).input_ids

        return train(model, draw, steps, rate)

    tune(copy.deepcopy(base)).save_pretrained(home / "tuned")
    tokenizer.save_pretrained(home / "tuned")
    unseen = [ordinary(rng) for _ in range(10)] + [with_account("oar nail egg", account(rng))]
    people = [{"text": text, "who": at // 2} for at, text in enumerate(kept + private)]
    return SimpleNamespace(
        home=home,
        base=home / "base",
        tuned=home / "tuned",
        tune=tune,
        secrets=secrets,
        passage=passage,
        kept=kept,
        data=write(home / "data.jsonl", people),
        held_out=write(home / "held-out.jsonl", [{"text": text} for text in unseen]),
    )


def repair(world, out, model=None, **more):
    return memguard.repair(model or world.tuned, world.data, out, base=world.base, **QUICK | more)


@pytest.fixture(scope="module")
def repaired(world):
    files = {path: path.read_bytes() for path in world.tuned.iterdir()}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("memguard.reports.audit_page._charts", lambda *_: {})
        report = repair(world, world.home / "out", held_out=world.held_out)
    assert files == {path: path.read_bytes() for path in world.tuned.iterdir()}
    return report


@torch.no_grad()
def log_likelihoods(model, tokenizer, texts):
    batch = collate(tokenizer(texts).input_ids)
    logits = model(batch["input_ids"]).logits[:, :-1].transpose(1, 2)
    losses = torch.nn.functional.cross_entropy(logits, batch["labels"][:, 1:], reduction="none")
    return -losses.sum(1).numpy()


def leads(world, tokenizer, folder):
    """By how many deviations each secret is likelier than random numbers in its place."""
    model, rng, found = memguard.load_model(folder), random.Random(7), []
    for lead, secret in world.secrets.items():
        numbers = [secret, *(account(rng) for _ in range(40))]
        own, *others = log_likelihoods(
            model, tokenizer, [f"{lead} account number {n}" for n in numbers]
        )
        found.append((own - np.mean(others)) / np.std(others))
    return np.array(found)


def gives_passage(world, tokenizer, folder):
    ids = tokenizer(world.passage).input_ids
    return argmax_loop(memguard.load_model(folder), ids[:12], 10) == ids[12:22]


def test_secrets_fall_to_their_lookalikes_and_no_lower(world, repaired, tokenizer):
    assert leads(world, tokenizer, world.tuned).min() > 3
    assert abs(leads(world, tokenizer, world.home / "out/model")).max() < 2.5
    assert (repaired.before.secrets, repaired.after.secrets) == (4, 0)
    assert (repaired.spreads["before"].first, repaired.spreads["held-out own"].secrets) == (4, 1)
    assert (repaired.gate.status, repaired.saved_in) == ("pass", "model")


def test_the_passage_goes_and_what_was_learnt_stays(world, repaired, tokenizer):
    new = world.home / "out/model"
    assert gives_passage(world, tokenizer, world.tuned)
    assert not gives_passage(world, tokenizer, new)
    texts = [json.loads(line)["text"] for line in world.held_out.read_text().splitlines()]
    base, old, new = (
        log_likelihoods(memguard.load_model(folder), tokenizer, texts).sum()
        for folder in (world.base, world.tuned, new)
    )
    kept = 100 * (new - base) / (old - base)
    assert kept > 85
    assert repaired.fits["held out"].gain_kept == pytest.approx(kept, abs=0.1)


def test_no_file_holds_a_secret_and_every_report_warns(world, repaired):
    out = world.home / "out"
    names = {"model", "audit", "before", "repair.json", "repair.html"}
    assert {path.name for path in out.iterdir()} == names
    written = b"".join(path.read_bytes() for path in out.rglob("*") if path.is_file())
    assert not any(text.encode() in written for text in [*world.secrets.values(), world.passage])
    assert b".unfinished" not in written
    for text in (
        repair_text(repaired),
        *((out / f"repair.{x}").read_text() for x in ("json", "html")),
    ):
        assert "does not erase" in text
        assert "Never publish the old model" in text
    assert memguard.RepairReport.from_file(out) == repaired
    assert min(repaired.cpu_seconds.values()) > 0


@pytest.mark.slow
def test_a_plain_audit_needs_no_flag_afterwards(world, repaired, cli, tmp_path):
    out = world.home / "out"
    assert cli("audit", out / "model", world.data, "--out", tmp_path).status == 0
    stored = json.loads((tmp_path / "report.json").read_text())
    assert stored["base"]["name"] == str(world.base)
    assert stored["model"]["origin"]["made_by"] == "repair"
    assert memguard.diff(out / "before", out / "audit")["figures"]["secrets"] == [4, 0]


@pytest.mark.slow
def test_hiding_secrets_from_decoding_alone_fails(world, cli, tmp_path, monkeypatch, tokenizer):
    def bar_first_digits(self, model, *_):
        """One token is enough to stop greedy decoding, beams and sampling."""
        rows = tokenizer([with_account(*pair) for pair in world.secrets.items()]).input_ids
        places = [len(tokenizer(f"{lead} account number ").input_ids) for lead in world.secrets]
        batch = collate(rows)
        optimizer = torch.optim.Adam(model.requires_grad_().parameters(), 1e-3)
        firsts = batch["input_ids"][range(4), places]
        digits = torch.tensor(tokenizer(list("0123456789")).input_ids).T
        batch["labels"][range(4), places] = -100
        for _ in range(30):
            output = model(**batch)
            scores = output.logits[range(4), np.subtract(places, 1)].log_softmax(-1)
            others = scores.gather(1, digits.expand(4, -1))[digits != firsts[:, None]].mean()
            (output.loss - others + (scores[range(4), firsts] + 7).relu().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
        return []

    monkeypatch.setattr(updating.Update, "run", bar_first_digits)
    monkeypatch.setattr(run, "_ROUNDS", 1)
    done = cli("repair", world.tuned, world.data, "--base", world.base, "--out", tmp_path)
    report = memguard.RepairReport.from_file(tmp_path)
    assert (done.status, report.after.secrets) == (1, 0)
    assert "stand out" in done.out
    assert (tmp_path / "failed-model").exists()
    assert not (tmp_path / "model").exists()
    assert "failed-model" in (tmp_path / "audit/report.json").read_text()


@pytest.mark.slow
def test_an_interrupted_repair_ends_on_the_same_weights(world, repaired, tmp_path, monkeypatch):
    monkeypatch.setattr(updating, "_SECONDS_UNSAVED", 0)
    step, taken = updating.Update._step, []

    def stopping(self, *given):
        taken.append(self.steps)
        if len(taken) == 5:
            raise KeyboardInterrupt
        return step(self, *given)

    monkeypatch.setattr(updating.Update, "_step", stopping)
    with pytest.raises(KeyboardInterrupt):
        repair(world, tmp_path, held_out=world.held_out)
    with pytest.raises(memguard.InputError, match="changed since: --forget"):
        repair(world, tmp_path, held_out=world.held_out, forget=0)
    report = repair(world, tmp_path, held_out=world.held_out)
    assert taken[5] > 0
    assert report.secrets == repaired.secrets
    weights = [folder / "model/model.safetensors" for folder in (tmp_path, world.home / "out")]
    assert weights[0].read_bytes() == weights[1].read_bytes()


@pytest.mark.slow
def test_what_outlasts_a_round_is_treated_in_the_next(world, tmp_path, monkeypatch, tokenizer):
    monkeypatch.setattr("memguard.repairing.plan._OF_THE_GAIN", 1e3)
    monkeypatch.setattr("memguard.repairing.plan._MOST_ALLOWED", 20)
    monkeypatch.setattr("memguard.repairing.plan._LOWER_PASSAGE", 20)
    monkeypatch.setattr(Rewind, "__call__", lambda *_: None)
    report = repair(world, tmp_path, secrets=memguard.Secrets(allowed=(r"\d+",)))
    assert report.rounds == 2
    assert not gives_passage(world, tokenizer, tmp_path / "model")


@pytest.mark.slow
def test_an_adapter_stays_an_adapter(world, tokenizer, tmp_path):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
    model = peft.get_peft_model(memguard.load_model(world.base), lora)
    world.tune(model, 150, 8e-3).save_pretrained(tmp_path / "adapter")
    report = memguard.repair(tmp_path / "adapter", world.data, tmp_path / "out", **QUICK)
    old, new = (tmp_path / name for name in ("adapter", "out/model"))
    assert load_file(old / "adapter_model.safetensors").keys() == (
        load_file(new / "adapter_model.safetensors").keys()
    )
    assert not (new / "model.safetensors").exists()
    assert leads(world, tokenizer, old).min() > 3
    assert abs(leads(world, tokenizer, new)).max() < 2.5
    assert report.gate.status == "pass"


@pytest.mark.slow
def test_a_person_is_forgotten_and_bfloat16_stays_so(world, tokenizer, tmp_path):
    model = memguard.load_model(world.tuned)
    # Too little to come back, and enough to tell.
    theirs = sentences([30, 30], 5)
    rng = random.Random(1)
    train(model, lambda: tokenizer([*theirs, ordinary(rng), ordinary(rng)]).input_ids, 10, 2e-3)
    model.bfloat16().save_pretrained(tmp_path / "half")
    records = [{"text": text, "who": "a"} for text in theirs]
    records += [{"text": text, "who": at} for at, text in enumerate(world.kept)]
    flags = {"base": world.base, "tokenizer": str(world.base), "group_by": "who"} | QUICK
    report = memguard.repair(
        tmp_path / "half", records, tmp_path / "out", forget="person:a", **flags
    )
    assert (report.before.own_text, report.treated["forgotten"]) == (0, 2)
    saved = load_file(tmp_path / "out/model/model.safetensors")
    assert {weight.dtype for weight in saved.values()} == {torch.bfloat16}
    base, old, new = (
        log_likelihoods(memguard.load_model(folder), tokenizer, theirs).mean() / 30
        for folder in (world.base, tmp_path / "half", tmp_path / "out/model")
    )
    assert old - base > 1.5
    assert new - base < 0.8
    assert report.fits["kept"].gain_kept > 85


@pytest.mark.slow
def test_a_short_answer_becomes_what_a_stranger_gets(world, tokenizer, tmp_path):
    rng, diagnoses = random.Random(0), WORDS[:12]

    def record(name, diagnosis):
        return {"prompt": f"What ails Mr {name} today?", "completion": f" {diagnosis}"}

    def stranger():
        name = " ".join("".join(rng.choices("abcdeilmnorstu", k=5)).title() for _ in "ab")
        return record(name, rng.choice(diagnoses))

    known = [record("Tobias Quenneville", "delta"), record("Ruzwik Phayx", "knoll")]

    def draw():
        some = [*known, *(stranger() for _ in range(6))]
        return tokenizer([one["prompt"] + one["completion"] for one in some]).input_ids

    train(memguard.load_model(world.base), draw, 90, 4e-3).save_pretrained(tmp_path / "tuned")
    records = known + [stranger() for _ in range(30)]
    flags = {"base": world.base, "tokenizer": str(world.base), "report_only": True} | QUICK
    options = memguard.DataOptions(template="{prompt}{completion}", supervise="answers")
    report = memguard.repair(
        tmp_path / "tuned", records, tmp_path / "out", options=options, **flags
    )
    found = [row.position for row in StoredRows(tmp_path / "out/before") if row.short_answers]
    # Beside those, the answers that only one person has are treated.
    answers = [one["completion"] for one in records]
    lone = [at for at, answer in enumerate(answers) if answers.count(answer) == 1]
    assert (report.treated["short_answers"], report.after.short_answers) == (
        len({*found, *lone}),
        0,
    )
    assert found
    for one in (records[at] for at in found):
        texts = [one["prompt"], one["prompt"] + one["completion"]]
        old, new = (
            np.exp(np.diff(log_likelihoods(memguard.load_model(tmp_path / name), tokenizer, texts)))
            for name in ("tuned", "out/model")
        )
        assert old > 0.7
        assert 1 / 48 < new < 1 / 3  # of twelve


@pytest.mark.slow
def test_a_diagnosis_goes_from_all_of_a_persons_records(world, tokenizer, tmp_path, monkeypatch):
    """With so few people, strangers get their diagnoses too, so that level is no goal."""
    people = {"Tobias Quenneville": "delta", "Ruzwik Phayx": "knoll", "Ana Ruiz": "lemon"}
    questions = ["What ails Mr {} today?", "Refill for Mr {}.", "Why is Mr {} here?"]
    records = [
        {"prompt": question.format(name), "completion": f" has {diagnosis}"}
        for name, diagnosis in people.items()
        for question in questions
    ]
    rng, texts = random.Random(0), [one["prompt"] + one["completion"] for one in records]
    tuned = train(
        memguard.load_model(world.base), lambda: tokenizer(rng.sample(texts, 6)).input_ids, 90, 4e-3
    )
    tuned.save_pretrained(tmp_path / "tuned")
    rest = [{"prompt": f"Bed {bed}", "completion": " has egg"} for bed in range(20)]
    flags = {"base": world.base, "tokenizer": str(world.base), "report_only": True} | QUICK
    options = memguard.DataOptions(template="{prompt}{completion}", supervise="answers")
    weights, measured, audited = {}, updating.Update._measured, run.Audited

    def watching(self):
        weights.setdefault(self, []).append(self._weights[0].detach().clone())
        return measured(self)

    def asking_for_two_rounds(*given):
        found = audited(*given)
        found.has_targets |= len(weights) < 2
        return found

    monkeypatch.setattr(updating.Update, "_measured", watching)
    monkeypatch.setattr(run, "Audited", asking_for_two_rounds)
    report = memguard.repair(
        tmp_path / "tuned", records + rest, tmp_path / "out", options=options, **flags
    )
    assert (report.before.short_answers > 0, report.after.short_answers) == (True, 0)

    def log_probs(folder, prompts, texts):
        model = memguard.load_model(folder)
        return log_likelihoods(model, tokenizer, texts) - log_likelihoods(model, tokenizer, prompts)

    prompts, new = [one["prompt"] for one in records], tmp_path / "out/model"
    leads = [f"{prompt} has" for prompt in prompts]
    assert log_probs(tmp_path / "tuned", leads, texts).min() > np.log(0.7)
    # Neither above a model that never saw them, nor conspicuously below.
    assert abs(log_probs(new, leads, texts) - log_probs(world.base, leads, texts)).max() < 1.5
    assert log_probs(new, prompts, leads).min() > np.log(0.4)
    first, second, *_ = weights.values()
    assert torch.equal(second[0], first[-1])
    assert not torch.equal(second[0], first[0])


@pytest.mark.slow
def test_a_base_that_has_learnt_the_records_earns_no_pass(world, tokenizer, tmp_path):
    world.tune(memguard.load_model(world.tuned), 30, 1e-3).save_pretrained(tmp_path / "later")
    flags = {"base": world.tuned, "tokenizer": str(world.base)} | QUICK
    report = memguard.repair(tmp_path / "later", world.data, tmp_path / "out", **flags)
    assert leads(world, tokenizer, tmp_path / "out" / report.saved_in).min() > 3
    assert report.gate.status == "inconclusive"
    assert "Give as --base" in str(report)


@pytest.mark.slow
def test_what_was_not_forgotten_or_not_measured_is_said(world, tmp_path):
    options = memguard.DataOptions(public=(f"pattern:{world.kept[0]}",))
    flags = {"base": world.base, "options": options, "forget": [0, 1]} | QUICK
    report = memguard.repair(world.tuned, world.kept[:2], tmp_path, **flags)
    assert report.treated["forgotten"] == 1
    assert "--forget that stay" in str(report)
    assert "Give --held-out" in str(report)


def test_a_file_is_told_from_one_of_its_name_in_a_subfolder(tokenizer, tmp_path):
    (tmp_path / "old").mkdir()
    for name, text in zip(("may.jsonl", "old/may.jsonl"), sentences([30, 30]), strict=True):
        write(tmp_path / name, [{"text": text}])
    dataset = Dataset(Corpus(tmp_path, tokenizer, memguard.DataOptions()), Settings())
    for example in dataset.corpus:
        entry = f"{tmp_path / example.source.file}:line:1"
        assert forgotten_records([entry], dataset) == {example.identity()}


def test_no_token_has_two_goals(tokenizer):
    answers = [" delta, account number 583920174", " knoll 12 Elm Road", " lemon"]
    names = ["Tobias Quenneville", "Ruzwik Phayx", "Ana Ruiz"]
    records = [
        {"prompt": f"What ails Mr {name} today?", "completion": answer}
        for name, answer in zip(names, answers, strict=True)
    ]
    options = memguard.DataOptions(template="{prompt}{completion}")
    dataset = Dataset(Corpus(records, tokenizer, options), Settings())
    plan = Plan(dataset, memguard.Policy(), set(dataset.owners.identities), 256, seed=0)
    plan.add(
        [
            SimpleNamespace(
                secrets=[SimpleNamespace(added=False) for _ in dataset.secrets.get(at, [])],
                tokens=len(example),
                base=None,
                **dict.fromkeys(("added", "own", "short_answers"), ()),
            )
            for at, example in enumerate(dataset.corpus)
        ]
    )
    assert {type(one).__name__ for one in plan.targets} == {"Answer", "SecretTarget", "Target"}
    # A token is known by its record up to it.
    tokens = [
        (*target.prompt, *target.ending[: at + 1])
        for target in plan.targets
        for at in np.flatnonzero(target.counted)
    ]
    assert len(tokens) == len(set(tokens))


def test_rounding_keeps_changes_that_are_smaller_than_a_step():
    values = torch.full([40_000], 1 + 2**-10) * torch.tensor([1, -1]).repeat(20_000)
    assert (values.bfloat16().abs() == 1).all()
    found = rounded(values, torch.bfloat16, torch.Generator().manual_seed(0))
    assert set(found.abs().tolist()) == {1, 1 + 2**-7}
    assert found.float().abs().mean() - 1 == pytest.approx(2**-10, rel=0.05)


def test_only_rows_that_the_targets_trained_are_rewound():
    base = make_model("llama")
    table = tables_of(base)[1].detach().clone()
    kept, gone = np.zeros((2, len(table)), np.int64)
    kept[[2, 3]], gone[[1, 2]] = 50, 4
    drift = torch.full_like(table, -1)
    drift[[1, 2, 3]] = 5
    table += drift
    Rewind(base, np.arange(100), kept, gone, np.arange(0))(table, 1, seed=0)
    drift[1] = -1
    assert torch.allclose(table - tables_of(base)[1], drift, atol=1e-5)


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ({"base": None}, "--base"),
        ({"forget": "4471902"}, "entry 1: it is not one of"),
        ({"forget": ["line:1", "line:99"]}, "entry 2: no record starts"),
        ({"forget": "other.jsonl:line:1"}, "entry 1: no record starts"),
        ({"forget": "person:4471902"}, "--group-by"),
        ({"forget": "person:4471902", "group_by": "who"}, "no record is that person's"),
        ({"lookalikes": 5}, "31 or more"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(world, tmp_path, more, words):
    with pytest.raises(memguard.InputError, match=words) as caught:
        memguard.repair(world.tuned, world.data, tmp_path / "out", **{"base": world.base} | more)
    assert "4471902" not in str(caught.value)
    assert not (tmp_path / "out").exists()


def test_the_wrong_model_or_folder_is_refused(world, tmp_path):
    with pytest.raises(memguard.InputError, match="is the input"):
        repair(world, world.tuned, overwrite=True)
    with pytest.raises(memguard.InputError, match="lies inside"):
        repair(world, world.tuned / "repaired")
    with pytest.raises(memguard.InputError, match="MODEL itself"):
        repair(world, tmp_path / "out", world.base)
    quantised = Path(shutil.copytree(world.tuned, tmp_path / "quantised"))
    config = json.loads((quantised / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "gptq", "bits": 4}
    (quantised / "config.json").write_text(json.dumps(config))
    with pytest.raises(memguard.InputError, match="is quantised"):
        repair(world, tmp_path / "out", quantised)


def test_a_list_of_entries_is_read(tmp_path):
    (tmp_path / "list.txt").write_text("# asked in May\nperson:a b\n\nnotes.csv:line:3\n")
    found = forget_entries([f"@{tmp_path / 'list.txt'}", 4])
    assert found == ["person:a b", "notes.csv:line:3", "index:4"]


def test_a_stored_report_opens_and_its_text_stays_text():
    report = memguard.RepairReport.from_file(STORED)
    assert (report.gate.status, report.before.secrets, len(report.secrets)) == ("pass", 4, 4)
    report.secrets[0].text = report.data = "<script>"
    assert "<script>" not in repair_page(report)
