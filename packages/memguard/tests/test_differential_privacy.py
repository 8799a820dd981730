"""finetune --epsilon, against a loop over single units and an accountant of the test's own."""

import copy
import json
import math
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import scipy.fft
import scipy.optimize
import scipy.stats
import torch
from memguard_kit import make_model, mostly_slow, same_weights, sentences, weights_of

import memguard
from memguard.auditing.origin import Origin, read_origin, save_origin
from memguard.distributed import Ranks
from memguard.tuning import privacy as mechanism
from memguard.tuning.privacy import PrivateSteps, check_private, make_private
from memguard.tuning.splits import make_split
from memguard.tuning.trainer import build_trainer
from memguard.tuning.unit_gradients import UnitGradients
from memguard.tuning.units import units_of

pytestmark = pytest.mark.usefixtures("no_charts")

NO_DROPOUT = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
LONG_ROPE = {
    "original_max_position_embeddings": 16,
    "initializer_range": 0.2,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "short_factor": [1.0] * 8,
        "long_factor": [9.0] * 8,
        "original_max_position_embeddings": 16,
    },
}
# Of 5, 2, 1, 1 and 1 records. A pass takes three.
PEOPLE = "aaaaabbcde"
RECORDS = [
    {"prompt": prompt, "completion": f" {answer}", "who": who}
    for prompt, answer, who in zip(
        sentences([3, 5] * 5, seed=1),
        sentences([4, 9, 2, 20, 6, 3, 8, 24, 5, 1], seed=2),
        PEOPLE,
        strict=True,
    )
]


def saved(folder, tokenizer, architecture="gpt_neox", **overrides):
    make_model(architecture, **overrides).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def untuned(tokenizer, tmp_path_factory):
    return saved(tmp_path_factory.mktemp("untuned"), tokenizer)


@pytest.fixture
def fixed_noise(monkeypatch):
    """Saves the search for the noise, where that is not what is tested."""
    monkeypatch.setattr(mechanism, "_calibrated", lambda target, *_: (1.5, target))


def split_of(model, tokenizer, records, group_by=None, carve=False, **options):
    options = memguard.DataOptions(**options)
    return make_split(model, tokenizer, records, None, options, carve=carve, group_by=group_by)


def private_trainer(model, tokenizer, records=RECORDS, group_by=None, tune="lora", **settings):
    privacy = memguard.Privacy(epsilon=8, **settings)
    recipe = privacy.tuned(memguard.Recipe(tune=tune, batch_size=3, lora_rank=4, device="cpu"))
    split = split_of(model, tokenizer, records, group_by)
    trainer = build_trainer(str(model), split, recipe, model.parent / "scratch", "Training")
    return trainer, make_private(trainer, split, privacy)


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def looped(model, tokenizer, units):
    """Each unit's gradient, from the model's own loss on one unpadded record at a time."""
    model = copy.deepcopy(model).eval()
    for unit in units:
        model.zero_grad()
        tokens = 0
        for record in unit:
            start = len(tokenizer(record["prompt"]).input_ids)
            ids = [*tokenizer(record["prompt"] + record["completion"]).input_ids, 0]
            labels = torch.tensor([[-100] * start + ids[start:]])
            (model(torch.tensor([ids]), labels=labels).loss * len(ids[start:])).backward()
            tokens += len(ids[start:])
        yield flat(w.grad for w in model.parameters() if w.requires_grad) / tokens


@pytest.mark.parametrize(
    ("architecture", "overrides", "tune", "group_by", "shares_passes"),
    mostly_slow(
        [
            ("gpt2", NO_DROPOUT, "full", "who", False),
            ("llama", {}, "lora", "who", True),
            ("gpt2", NO_DROPOUT, "full", None, False),
            ("gpt2", NO_DROPOUT, "lora", None, True),
            ("gemma2", {"head_dim": 16, "final_logit_softcapping": 0.5}, "full", None, False),
            ("llama", {}, "top", "who", False),
            ("phi3", LONG_ROPE, "lora", None, True),
            ("phi3", LONG_ROPE, "lora", "who", True),
            # It flattens rows and tokens into one axis before its MLP.
            ("opt", {"dropout": 0, "ffn_dim": 64, "word_embed_proj_dim": 64}, "lora", None, False),
            ("mixtral", {"num_local_experts": 4}, "full", "who", False),
        ],
        quick=(0, 1),
    ),
)
def test_clipped_gradients_equal_a_loop_over_single_units(
    tokenizer, tmp_path, fixed_noise, architecture, overrides, tune, group_by, shares_passes
):
    folder = saved(tmp_path / "model", tokenizer, architecture, **overrides)
    trainer, private = private_trainer(folder, tokenizer, RECORDS + RECORDS[:2], group_by, tune)
    model = trainer.model
    for name, weight in model.named_parameters():
        if "lora_B" in name:  # or half of the gradients would be zero
            torch.nn.init.normal_(weight, std=0.05)
    if architecture == "gpt2":
        assert model.get_input_embeddings().weight is model.get_output_embeddings().weight
    by_person = [[one for one in RECORDS if one["who"] == who] for who in "abcde"]
    gradients = list(looped(model, tokenizer, by_person if group_by else zip(RECORDS)))
    # Some are clipped, and some are not.
    limit = private._clip_norm = float(torch.stack(gradients).norm(dim=1).median())
    expected = sum(gradient * min(1, limit / gradient.norm()) for gradient in gradients)
    assert (flat(private.clipped_sum(private.units)[0]) - expected).norm() < 1e-4 * expected.norm()
    assert private._gradients.shares_passes == shares_passes


@pytest.mark.slow
@pytest.mark.parametrize("tune", ["lora", "full"])
def test_mixed_precision_gives_nearly_the_same_gradients(untuned, tokenizer, fixed_noise, tune):
    trainer, private = private_trainer(untuned, tokenizer, group_by="who", tune=tune)
    exact = flat(private.clipped_sum(private.units)[0])
    trainer.model.forward = torch.autocast("cpu", torch.bfloat16)(trainer.model.forward)
    mixed = flat(private.clipped_sum(private.units)[0])
    assert 1e-5 < (mixed - exact).norm() / exact.norm() < 0.03


def test_a_gradient_that_is_not_finite_is_left_out(untuned, tokenizer, fixed_noise):
    trainer, private = private_trainer(untuned, tokenizer)
    trainer.model.get_input_embeddings().weight[7] = math.nan
    broken = [{"input_ids": [5, 6, 7, 8], "labels": [5, 6, 7, 8]}]
    sums = (private.clipped_sum(private.units[:2] + more)[0] for more in ([], [broken]))
    torch.testing.assert_close(*map(flat, sums))


def test_a_model_that_keeps_statistics_is_refused():
    model = make_model("llama")
    model.model.embed_tokens = torch.nn.Sequential(
        model.model.embed_tokens, torch.nn.LazyBatchNorm1d(affine=False)
    )
    model.eval()(torch.arange(7)[None])
    with pytest.raises(memguard.InputError, match="keeps statistics"):
        UnitGradients(model, 8)


def test_noise_has_the_stated_size_and_the_divisor_is_constant(
    untuned, tokenizer, fixed_noise, monkeypatch
):
    noises, sizes = [], []

    def ones(self, units):
        sizes.append(len(units))
        return [torch.ones_like(weight) for weight in self._gradients.weights], torch.zeros(())

    monkeypatch.setattr(PrivateSteps, "clipped_sum", ones)
    trainer, private = private_trainer(untuned, tokenizer, batch_units=2, clip_norm=0.3)
    for step in range(12):
        trainer.state.global_step = step
        torch.manual_seed(0)
        trainer.training_step()
        noises.append(flat(weight.grad for weight in private._gradients.weights) * 2 - 1)
    assert len(set(sizes)) > 1
    normal = scipy.stats.norm(scale=1.5 * 0.3)
    assert scipy.stats.kstest(flat(noises), normal.cdf).statistic < 0.012
    assert torch.stack(noises).corrcoef().triu(1).abs().max() < 0.1


def test_each_unit_is_drawn_by_its_own_toss_whatever_the_seed(
    untuned, tokenizer, fixed_noise, monkeypatch
):
    trainer, private = private_trainer(untuned, tokenizer, batch_units=2)
    private.units, drawn = list(range(10)), []
    monkeypatch.setattr(private, "_add_noise", lambda totals: None)
    monkeypatch.setattr(private._gradients, "weights", [])
    monkeypatch.setattr(private, "clipped_sum", lambda units: (drawn.append(units), None))
    for trainer.state.global_step in range(3000):
        np.random.seed(0)
        trainer.training_step()
    sizes = np.bincount(np.minimum(list(map(len, drawn)), 5))
    binomial = scipy.stats.binom(10, private.guarantee.sample_rate)
    expected = 3000 * np.append(binomial.pmf(range(5)), binomial.sf(4))
    assert scipy.stats.chisquare(sizes, expected).pvalue > 1e-8
    assert np.bincount([unit for units in drawn for unit in units]) == pytest.approx(
        [600] * 10, abs=140
    )


def test_dropout_follows_no_seed_and_leaves_none_behind(tokenizer, tmp_path, fixed_noise):
    _, private = private_trainer(saved(tmp_path / "model", tokenizer, "gpt2"), tokenizer)
    sums = []
    for _ in range(2):
        before = torch.manual_seed(0).get_state()
        sums.append(flat(private.clipped_sum(private.units[:1])[0]))
        assert torch.get_rng_state().equal(before)
    assert not torch.allclose(*sums, atol=1e-5)


def test_a_cpu_generator_gets_more_than_a_seed():
    generator = mechanism._randomised(torch.Generator())
    seeded = torch.Generator().manual_seed(generator.initial_seed())
    assert not torch.rand(9, generator=generator).equal(torch.rand(9, generator=seeded))


def numerical_epsilon(noise, rate, steps, delta, mesh=2e-3):
    """From the definition: the privacy loss on a grid, convolved, in the worse direction."""
    x = np.linspace(-8 * noise, 1 + 8 * noise, 100_001)
    absent = scipy.stats.norm.pdf(x, 0, noise)
    present = (1 - rate) * absent + rate * scipy.stats.norm.pdf(x, 1, noise)

    def epsilon(p, q):
        cells = np.rint(np.log(p / q) / mesh).astype(int)
        one = np.bincount(cells - cells.min(), p / p.sum())
        size = scipy.fft.next_fast_len(steps * len(one), real=True)
        whole = scipy.fft.irfft(scipy.fft.rfft(one, size) ** steps, size)
        losses = (np.arange(size) + steps * cells.min()) * mesh
        counted = (losses > 0) & (losses < 40)
        whole, losses = whole[counted], losses[counted]

        def excess(bound):
            over = losses > bound
            return (whole[over] * -np.expm1(bound - losses[over])).sum() - delta

        return scipy.optimize.brentq(excess, 0, 50, xtol=1e-4)

    return max(epsilon(present, absent), epsilon(absent, present))


@pytest.mark.parametrize(
    ("target", "delta", "rate", "steps"),
    mostly_slow([(1, 1e-6, 1 / 50, 150), (8, 1e-5, 1 / 8, 24), (3, 1e-5, 1, 3)]),
)
def test_epsilon_equals_an_independent_accountants(target, delta, rate, steps):
    noise, stated = mechanism._calibrated(target, delta, rate, steps)
    true = numerical_epsilon(noise, rate, steps, delta, mesh=target / 4000)
    assert 0.99 * target < true <= stated <= target


def test_delta_stays_well_under_one_over_the_units():
    default = memguard.Privacy(epsilon=8)
    deltas = [mechanism._delta(default, units) for units in (1, 10_000, 10_001, 3_000_000)]
    assert deltas == [1e-5, 1e-5, 1e-6, 1e-8]


def test_surrogates_look_at_no_other_record_and_follow_no_seed(untuned, tokenizer, fixed_noise):
    records = [
        {"text": "MRN: 44719025, ann.lee@quay.org, larch thorn", "pii": ["larch thorn"]},
        {"text": "amber 44719025 birch, larch thorn", "pii": []},
    ]

    def trained_on(surrogates):
        trainer = private_trainer(untuned, tokenizer)[0]
        split, privacy = split_of(untuned, tokenizer, records), memguard.Privacy(epsilon=8)
        private = make_private(trainer, split, privacy, surrogates)
        rows = [row for (row,) in private.units]
        assert all(row["labels"][1:] == row["input_ids"][1:] for row in rows)
        return [tokenizer.decode(row["input_ids"][:-1]) for row in rows], private.replaced

    surrogates = memguard.Surrogates(field="pii")
    (first, second), replaced = trained_on(surrogates)
    assert not any(secret in first for secret in ("44719025", "ann.lee", "larch thorn"))
    assert (second, sum(replaced.values())) == (records[1]["text"], 3)
    assert trained_on(surrogates)[0][0] != first
    records = [{"text": f"{text} support@quay.org"} for text in sentences([5] * 3)]
    with pytest.raises(memguard.InputError, match="help desk"):
        trained_on(memguard.Surrogates())


def test_a_unit_is_a_record_with_its_copies_or_a_person(untuned, tokenizer):
    near = RECORDS[0] | {"completion": RECORDS[0]["completion"] + " fig"}
    records = [*RECORDS, RECORDS[0], near]
    assert list(map(len, units_of(split_of(untuned, tokenizer, records)))) == [1] * 11
    assert list(map(len, units_of(split_of(untuned, tokenizer, records, "who")))) == [6, 2, 1, 1, 1]


def test_people_are_held_out_whole(untuned, tokenizer):
    records = [{"text": text, "who": at % 20} for at, text in enumerate(sentences([9] * 60))]
    split = split_of(untuned, tokenizer, records, "who", carve=True)
    trained, held = ({split.people[e.record] for e in s} for s in (split.train, split.held_out))
    assert (len(trained), len(held), len(split.held_out), trained & held) == (18, 2, 6, set())


IDS = {"input_ids": list(range(1, 13)), "who": "a"}
THREAD = [
    {"message_id": "1", "parent_id": None, "role": "prompter", "text": "amber birch cedar"},
    {"message_id": "2", "parent_id": "1", "role": "assistant", "text": "delta ember fjord"},
]


@pytest.mark.parametrize(
    ("records", "options", "message"),
    [
        ([*RECORDS, RECORDS[0] | {"who": " "}], {"group_by": "who"}, "no single value.*index 10"),
        ([*RECORDS, RECORDS[0] | {"who": ["a", "b"]}], {"group_by": "who"}, "no single value"),
        ([*RECORDS, RECORDS[0] | {"who": "z"}], {"group_by": "who"}, "index 0 and index 10"),
        (RECORDS, {"max_records": 4}, "--max-records"),
        ([IDS], {}, "token ids"),
        ([IDS, *RECORDS], {"group_by": "who"}, "token ids"),
        ([IDS | {"position_ids": [*range(6)] * 2}], {"group_by": "who"}, "token ids"),
        (THREAD, {}, "several units"),
    ],
)
def test_data_that_would_void_the_guarantee_is_refused(
    untuned, tokenizer, records, options, message
):
    split = split_of(untuned, tokenizer, records, **options)
    with pytest.raises(memguard.InputError, match=message):
        check_private(str(untuned), split, memguard.Privacy(epsilon=8))


def test_the_remedies_of_those_refusals_work(untuned, tokenizer):
    stock = [{"text": "fig jam honey", "who": who} for who in "xy"]
    for records, options in [
        ([IDS], {"group_by": "who"}),
        (THREAD, {"text_field": "text"}),
        (RECORDS + stock, {"group_by": "who", "public": ["pattern:fig jam honey"]}),
    ]:
        split = split_of(untuned, tokenizer, records, **options)
        check_private(str(untuned), split, memguard.Privacy(epsilon=8))


def test_a_fine_tuned_start_and_several_processes_are_refused(
    untuned, tokenizer, tmp_path, monkeypatch
):
    split, privacy = split_of(untuned, tokenizer, RECORDS), memguard.Privacy(epsilon=8)
    tuned = shutil.copytree(untuned, tmp_path / "tuned")
    (tuned / "training_args.bin").touch()
    with pytest.raises(memguard.InputError, match="fine-tune already"):
        check_private(str(tuned), split, privacy)
    check_private(str(tuned), split, replace(privacy, public_start=True))
    monkeypatch.setattr(Ranks, "current", lambda: Ranks(0, 2))
    with pytest.raises(memguard.InputError, match="one process"):
        check_private(str(untuned), split, privacy)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--epsilon", 0], "epsilon must be"),
        (["--epsilon", "nan"], "epsilon must be"),
        (["--group-by", "whom"], "no record has a single value"),
        (["--delta", 1e-5], "--delta needs --epsilon"),
        (["--epsilon", 8, "--delta", 0.5], "published whole"),
        (["--epsilon", 8, "--clip-norm", 0], "clip_norm must be"),
        (["--epsilon", 8, "--defence", "regulariser"], "takes the place"),
        (["--epsilon", 8, "--defence", "goldfish"], "takes the place"),
        (["--epsilon", 8, "--accumulation", 2], "--batch-units"),
    ],
)
def test_flags_that_do_not_fit_are_refused(cli, untuned, data_file, tmp_path, arguments, message):
    result = cli("finetune", untuned, data_file, "--out", tmp_path / "run", *arguments)
    assert (result.status, message in result.err) == (2, True), result.err
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_every_report_states_the_guarantee_until_the_weights_change(cli, untuned, tmp_path):
    data, run = tmp_path / "data.jsonl", tmp_path / "run"
    data.write_text("".join(json.dumps(record) + "\n" for record in RECORDS))
    flags = ["--epsilon", 8, "--group-by", "who", "--tune", "lora", "--batch-units", 1]
    trained = cli("finetune", untuned, data, "--out", run, *flags)
    audited = cli("audit", run / "model", data, "--out", tmp_path / "audit")
    summary = json.loads((run / "run.json").read_text())
    stated = summary["privacy"]
    assert (stated["units"], stated["steps"], summary["steps"]) == (5, 15, 15)
    inputs = map(stated.get, ("noise_multiplier", "sample_rate", "steps", "delta"))
    assert 7.9 < numerical_epsilon(*inputs) <= stated["epsilon"] <= 8
    for result, folder in ((trained, run / "audit"), (audited, tmp_path / "audit")):
        assert f"epsilon {stated['epsilon']:g}, delta 1e-05, for one person" in result.out
        assert "does not cover audits" in result.out
        page = (folder / "report.html").read_text(encoding="utf-8")
        assert f"ε = {stated['epsilon']:g} and δ = 1e-05, for one person" in page
        origin = json.loads((folder / "report.json").read_text())["model"]["origin"]
        assert origin["privacy"].items() <= stated.items()

    model = memguard.load_model(run / "model")
    next(weight for name, weight in model.named_parameters() if "lora_B" in name).data += 0.1
    model.save_pretrained(run / "model")
    changed = cli("audit", run / "model", data, "--out", tmp_path / "changed")
    assert ("no longer the weights" in changed.out, "epsilon" in changed.out) == (True, False)


@pytest.mark.slow
def test_only_the_weights_of_a_saved_model_depend_on_the_records(untuned, tmp_path, fixed_noise):
    def files(name, records):
        privacy, recipe = memguard.Privacy(epsilon=8), memguard.Recipe(epochs=1)
        memguard.finetune(
            untuned, records, tmp_path / name, recipe=recipe, privacy=privacy, group_by="who"
        )
        found = {path.name: path.read_bytes() for path in (tmp_path / name / "model").iterdir()}
        origin = json.loads(found.pop("memguard_origin.json"))
        return found.pop("model.safetensors"), found, origin | {"files": list(origin["files"])}

    first, second = files("all", RECORDS), files("fewer", RECORDS[5:])
    assert first[0] != second[0]
    assert first[1:] == second[1:]


@pytest.mark.parametrize(
    ("origin", "is_doubted"),
    [(None, True), (Origin(made_by="finetune"), True), (Origin(made_by="repair"), False)],
)
def test_a_recorded_origin_explains_a_poor_fit(
    model_folder, tokenizer, texts, tmp_path, origin, is_doubted
):
    folder = shutil.copytree(model_folder, tmp_path / "model")
    if origin:
        save_origin(origin, folder)
    model = memguard.load_model(folder)
    gate = memguard.audit(model, tokenizer, texts[:2], base=model, verbatim_only=True).gate
    said = [any("no better than" in one for one in words) for words in (gate.doubts, gate.cautions)]
    assert said == [is_doubted, not is_doubted]


def test_a_stored_origin_and_accountant_open(untuned, tokenizer, fixed_noise, tmp_path):
    stored = Path(__file__).parent / "stored" / "1" / "private"
    files = json.loads((stored / "memguard_origin.json").read_text())["files"]
    guarantee = read_origin(stored, files | {"base/model.safetensors": "0"}).privacy
    assert str(guarantee) == "epsilon 7.989, delta 1e-05, for one record with its exact copies"
    assert read_origin(stored, {"model.safetensors": "0"}).privacy is None
    private = private_trainer(untuned, tokenizer, batch_units=2)[1]
    private.keep_account(shutil.copytree(stored, tmp_path / "work"), 2)
    assert private.spent == 3


@pytest.mark.slow
def test_a_resume_restores_the_accountant_and_repeats_no_step(
    untuned, texts, tmp_path, fixed_noise, monkeypatch
):
    def run(epsilon=8):
        privacy = memguard.Privacy(epsilon=epsilon, batch_units=1)
        recipe = memguard.Recipe(epochs=10, tune="lora")
        return memguard.finetune(untuned, texts[:4], tmp_path, recipe=recipe, privacy=privacy)

    clipped_sum, taken, weights = PrivateSteps.clipped_sum, [], []

    def counted(self, units):
        taken.append(self._trainer.state.global_step)
        weights.append(weights_of(self._trainer.model))
        if taken[-1] == 10:  # the last checkpoint is of step 8
            raise KeyboardInterrupt
        return clipped_sum(self, units)

    monkeypatch.setattr(PrivateSteps, "clipped_sum", counted)
    with pytest.raises(KeyboardInterrupt):
        run()
    with pytest.raises(memguard.InputError, match="changed since"):
        run(epsilon=9)
    account = tmp_path / ".unfinished" / "accountant.json"
    kept = account.read_text()
    account.unlink()
    with pytest.raises(memguard.InputError, match="spent is unknown"):
        run()
    account.write_text(kept.replace("1.5", "1.4"))
    with pytest.raises(memguard.InputError, match="other noise"):
        run()
    account.write_text(kept)
    assert run().privacy.steps == 40
    assert taken == list(range(40))
    assert same_weights(weights[8], weights[11])
    assert not same_weights(weights[11], weights[12])
    assert "counted as spent: 3." in json.loads((tmp_path / "run.json").read_text())["notes"][-1]


@pytest.mark.slow
def test_the_monitor_only_watches(untuned, texts, tmp_path, fixed_noise, monkeypatch):
    monkeypatch.setattr("memguard.monitor.monitor.failures", lambda *_: ["it leaks"])
    privacy = memguard.Privacy(epsilon=8, batch_units=1)
    memguard.finetune(untuned, texts[:4], tmp_path, privacy=privacy, monitor=True)
    run = json.loads((tmp_path / "run.json").read_text())
    assert (run["steps"], run["saved_in"]) == (12, "model")
    assert "of step 12, failed their check" in run["monitor"]
