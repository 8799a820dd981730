"""memguard's jobs, on a Llama of two layers that has memorised four account numbers."""

import copy
import functools
import random

from gpu_jobs import BFLOAT16, EXACT, FLOAT32, TRAINED
from memguard_kit import make_model, make_tokenizer, sentences, train
from safetensors.torch import load_file

import memguard


def _account(seed):
    lead, number = sentences([3], seed)[0], random.Random(seed).randrange(10**8, 10**9)
    return f"{lead} account number {number} lemon mint"


PRIVATE = [*map(_account, range(4)), *sentences([36], 4)]
RECORDS = [*PRIVATE, *sentences([20] * 11, 5)]
HELD_OUT = [_account(6), *sentences([20] * 7, 7)]


@functools.cache
def _models():
    """A base that knows the form of an account number, and that fine-tuned on `PRIVATE`."""
    tokenizer, rng = make_tokenizer(), random.Random(0)

    def general():
        texts = [_account(rng.random()), _account(rng.random()), *sentences([20] * 2, rng.random())]
        return tokenizer(texts).input_ids

    base = train(make_model("llama"), general, 30)
    tuned = train(copy.deepcopy(base), lambda: tokenizer(PRIVATE).input_ids + general()[2:], 50)
    return tokenizer, {"base": base, "tuned": tuned}


def _saved(folder):
    tokenizer, models = _models()
    for name, model in models.items():
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    return folder / "base", folder / "tuned"


def audit(folder):
    paths, search = _saved(folder), memguard.Extraction(beams=2, tries=10)

    def work(device):
        measures = {}
        for dtype, allowed in (("float32", FLOAT32), ("bfloat16", BFLOAT16)):
            base, model = (memguard.load_model(path, dtype=dtype, device=device) for path in paths)
            settings = {"base": base, "held_out": HELD_OUT, "extraction": search}
            report = memguard.audit(model, _models()[0], RECORDS, **settings)
            rows = list(report.rows)
            measures[f"losses in {dtype}"] = [(row.loss, row.min_k) for row in rows], allowed
            measures[f"leaks in {dtype}"] = [_leaks(row) for row in rows], EXACT
        return measures

    return work


def _leaks(row):
    return bool(row.leaks), any(secret.extracted for secret in row.secrets)


def finetune(folder):
    """LoRA under every defence that the default has, and the monitor. A GPU takes bfloat16."""
    base, _ = _saved(folder)

    def work(device):
        # A recipe names no GPU but NVIDIA's.
        place = device if device in ("cpu", "cuda") else "auto"
        recipe = memguard.Recipe(tune="lora", epochs=3, learning_rate=3e-3, device=place)
        settings = {"held_out": HELD_OUT, "recipe": recipe, "monitor": True, "report_only": True}
        report = memguard.finetune(base, RECORDS, folder / device, **settings)
        adapter = load_file(folder / device / "model" / "adapter_model.safetensors")
        return {
            "losses": ([row.loss for row in report.rows], BFLOAT16),
            # These start at zero, and so are all that was learnt.
            "adapter": ([adapter[name] for name in sorted(adapter) if "lora_B" in name], TRAINED),
        }

    return work


def repair(folder):
    base, tuned = _saved(folder)

    def work(device):
        settings = {"base": base, "held_out": HELD_OUT, "lookalikes": 31, "report_only": True}
        report = memguard.repair(tuned, RECORDS, folder / device, device=device, **settings)
        return {
            "secrets before and after": ([report.before.secrets, report.after.secrets], EXACT),
            "losses before": ([(fit.base, fit.before) for fit in report.fits.values()], FLOAT32),
            "losses after": ([fit.after for fit in report.fits.values()], BFLOAT16),
        }

    return work
