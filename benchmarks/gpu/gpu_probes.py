"""probes' jobs, on a tiny chat model, BERT and ViT with random weights."""

import contextlib
from unittest import mock

import numpy as np
import torch
import transformers
from gpu_jobs import BFLOAT16, FLOAT32, TRAINED
from PIL import Image
from probes_chats import chat_model, labelled, write_lines
from probes_kit import save, splits, tables, tiny
from safetensors.torch import load_file

import probes
from probes.demos import write_treebank

# An accuracy on a few dozen rows moves by several points when one of them changes sides.
SCORES = 0.1


@contextlib.contextmanager
def _briefly():
    """Probes train for one round. More would show nothing new, and take most of the time."""
    with (
        mock.patch.multiple("probes.methods.classifiers", MAX_ROUNDS=1),
        mock.patch.multiple("probes.methods.structural", MAX_ROUNDS=1),
        mock.patch.multiple("probes.methods.attention", MAX_ROUNDS=1),
    ):
        yield


def _scores(result):
    """Each device may choose another of two layers that tie, so only those of every layer count."""
    rows = [row for row in result.scores if row.layer is not None]
    by_key = {(row.target, row.metric, row.condition, row.layer): row.value for row in rows}
    return [value for _, value in sorted(by_key.items()) if np.isfinite(value)]


def _options(folder, device, **more):
    return {"device": device, "dtype": "float32", "cache": folder / f"{device}-cache", **more}


def chats(folder):
    """Train each kind of probe, then score, watch and steer with the CPU's."""
    pair, rows = chat_model(), labelled(80)
    model, data = save(pair, folder / "model"), write_lines(folder / "chats.jsonl", rows)
    asked = [row["messages"] for row in rows[:12]]

    @_briefly()
    def work(device):
        measures, options = {}, _options(folder, device, layers=[1], seeds=1)
        for kind in ("linear", "mean-difference", "mlp", "attention"):
            out = folder / device if kind == "linear" else None
            result = probes.classify(model, data=data, probe=kind, out=out, **options)
            measures[f"{kind} probe"] = result.probe.score(asked), BFLOAT16
        probe = probes.load_probe(folder / "cpu", dtype="bfloat16", device=device)
        measures["scores in bfloat16"] = probe.score(asked), BFLOAT16
        placing = {"dtype": "float32", "device": device}
        probes.apply(folder / "cpu", data, out=folder / f"{device}-applied", **placing)

        network = transformers.AutoModelForCausalLM.from_pretrained(model, use_kernels=False)
        network, probe = network.to(device), probes.load_probe(folder / "cpu", **placing)
        ids = pair[1].apply_chat_template(asked[0][:1], add_generation_prompt=True)["input_ids"]
        with probe.steer(network, 2), probe.watch(network) as watch:
            network.generate(torch.tensor([ids], device=device), max_new_tokens=4, do_sample=False)
        measures["watched"] = watch.token_scores, FLOAT32
        plan = {"strengths": [2], "random_directions": 1, "new_tokens": 3}
        steered = probes.steer(folder / "cpu", prompts=[x[:1] for x in asked], **plan, **placing)
        measures["steered"] = [row.value for row in steered.scores], BFLOAT16
        return measures

    return work


def _treebank(folder, seed=0):
    write_treebank(folder, 0, {"train": 40, "dev": 15, "test": 15})
    return save(tiny("bert", transformers.AutoModelForMaskedLM, seed), folder / f"step{seed}")


def sweep(folder):
    """Over two models, with every control."""
    models, files = [_treebank(folder, seed) for seed in (0, 1)], splits(folder, "conllu")
    controls = ["random-weights", "control-task", "description-length", "erasure"]

    @_briefly()
    def work(device):
        options = _options(folder, device, layers=[2], seeds=1, **files._asdict())
        results = probes.sweep(probes.classify, models, out=folder / device, **options)
        results.append(probes.classify(models[0], controls=controls, **options))
        return {"scores": ([*map(_scores, results)], SCORES)}

    return work


def arrays(folder):
    """Features that the user brings, in NumPy's float64."""
    files = tables(folder, *["a b " * 20] * 3)
    signal, rng = np.tile([[0], [2]], (20, 1)), np.random.default_rng(0)
    features = {split: rng.normal(signal, 1, (40, 4)) for split in files._fields}

    @_briefly()
    def work(device):
        options = {"device": device, "seeds": 1}
        kinds = ("linear", "mean-difference", "mlp")
        results = [probes.classify(features, *files, probe=kind, **options) for kind in kinds]
        return {"scores": ([*map(_scores, results)], SCORES)}

    return work


def finetune(folder):
    write_treebank(folder, 0, {"train": 40, "dev": 15, "test": 15})
    still = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}  # a GPU's masks differ
    model = save(tiny("bert", **still), folder / "model")
    before = load_file(model / "model.safetensors")

    def work(device):
        recipe = {"epochs": 1, "batch_size": 8, "learning_rate": 1e-3, "dtype": "bfloat16"}
        probes.finetune(model, *splits(folder, "txt"), out=folder / device, device=device, **recipe)
        (file,) = (folder / device).rglob("model.safetensors")
        after, name = load_file(file), "encoder.layer.2.output.dense.weight"
        return {"update": (after[f"bert.{name}"] - before[name], TRAINED)}

    return work


def trees(folder):
    model, files = _treebank(folder), splits(folder, "conllu")

    @_briefly()
    def work(device):
        options = _options(folder, device, layers=[2])
        structure = probes.structure(model, *files, ranks=[8], **options)
        ancestors = probes.ancestors(model, *splits(folder, "txt"), levels=["leaf"], **options)
        heads = probes.heads(model, *files[1:], min_arcs=5, dtype="float32", device=device)
        results = {"structure": structure, "ancestors": ancestors, "heads": heads}
        return {name: (_scores(result), SCORES) for name, result in results.items()}

    return work


def vision(folder):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
    config = transformers.ViTConfig(image_size=16, initializer_range=0.3, **sizes)
    torch.manual_seed(0)
    transformers.ViTModel(config).save_pretrained(folder / "model")
    rng = np.random.default_rng(0)
    for name, level in (("dark", 80), ("light", 170)):
        (folder / "images" / name).mkdir(parents=True)
        for number, pixels in enumerate(rng.normal(level, 20, (12, 16, 16, 3)).astype(np.uint8)):
            Image.fromarray(pixels).save(folder / "images" / name / f"{number}.png")

    def work(device):
        options = _options(folder, device, shots=[1])
        result = probes.vision(folder / "model", folder / "images", **options)
        return {"maps": (result.arrays["maps"], BFLOAT16), "scores": (_scores(result), SCORES)}

    return work
