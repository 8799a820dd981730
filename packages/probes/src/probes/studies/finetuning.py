"""`finetune`: training a sentence classifier, in a run that can stop at any step and resume."""

import copy
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
import transformers
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from probes._common.devices import seeded
from probes._common.errors import InputError, check_at_least
from probes._common.files import PathLike, writing
from probes._common.output import OutputFolder, move_aside
from probes._common.progress import progress_bar
from probes._common.stored import read_json
from probes.corpus import Corpus, Splits
from probes.features import loading, models
from probes.features.activations import load_transformer, resolve_settings
from probes.features.encoding import TextEncoder
from probes.features.layers import blocks_path
from probes.features.models import TextModel
from probes.features.options import FeatureSettings
from probes.methods.controls import baselines
from probes.methods.labels import Target, check_sentence_labels, sentence_labels
from probes.results import MODEL, RESULT_FILES, Result, ResultBuilder, is_same_job, write_json

_Job = dict[str, Any]  # all that must be the same for a run to resume
SAVE_SECONDS = 300.0
_POOL = 20  # batches that are sorted by length together, to pad less
_WARM_UP = 0.1
_MODEL_FILES = {"config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"}
FILES = RESULT_FILES | _MODEL_FILES | {"checkpoints"}


@dataclass(frozen=True)
class Recipe:
    epochs: int
    batch_size: int
    learning_rate: float
    seed: int
    freeze: int = 0
    checkpoints: int = 0

    def __post_init__(self) -> None:
        check_at_least(1, epochs=self.epochs, batch_size=self.batch_size)
        check_at_least(0, freeze=self.freeze, checkpoints=self.checkpoints)
        if not 0 < self.learning_rate < 1:
            raise InputError(f"learning_rate must be between 0 and 1, not {self.learning_rate}.")


def train(
    run: ResultBuilder,
    name: PathLike,
    options: FeatureSettings,
    corpora: Splits[Corpus],
    label: str | None,
    recipe: Recipe,
    output: OutputFolder,
    overwrite: bool,
) -> Result:
    """Leaves the tuned model in `output`, and its checkpoints for `move_checkpoints`."""
    if options.dtype == "float16" or isinstance(name, tuple):
        raise InputError("Fine-tuning takes a model's name or folder, and float32 or bfloat16.")
    check_sentence_labels(corpora, label)
    base = load_transformer(name, "finetune", options)
    if base.base:
        raise InputError(f"{base.name} is an adapter. Merge it into {base.base} to fine-tune it.")
    if other := next((own for own in corpora if own.form != "texts"), None):
        raise InputError(
            f"{other.path} holds {other.form}, and fine-tuning takes single texts. "
            "Name one column of text with --text-column."
        )
    options = resolve_settings(base, corpora.train, replace(options, unit="text"))
    corpora, encoded, notes = TextEncoder(base, options).splits(corpora)
    ids = encoded.map(lambda sentences: [torch.tensor(own.ids).long() for own in sentences])
    target = Target.of(label or "label", corpora.map(sentence_labels))
    run.notes += [*notes, *target.notes_on_unseen()]
    run.describe(corpora._asdict())
    recipe = replace(recipe, epochs=int(recipe.epochs), batch_size=int(recipe.batch_size))
    model = _classifier(base, target, recipe.freeze, recipe.seed)
    tuner = FineTuner(model, ids.train, target.labels.train, recipe, base.dtype)
    settings = vars(recipe) | {"dtype": models.dtype_name(base.dtype)}
    settings["weights"] = models.weights_digest(model.base_model)
    # keep_overlap is not in the job: the digests show what it changes.
    job = settings | {split: own["digest"] for split, own in run.data.items()}
    job["the config or tokenizer"] = base.setup_digest
    training = _Training(output, tuner, base.tokenizer, job, overwrite)
    training.run(ids.dev, target.labels.dev)

    guesses = {MODEL: tuner.predict(ids.test).numpy()[None]}
    guesses |= baselines(target, corpora, by_sentence=True)
    gold = target.labels.test.numpy()
    for condition, predicted in guesses.items():
        run.add_predictions(target.name, condition, predicted, gold, np.arange(len(gold)))
    run.details |= {"losses": training.losses, "dev accuracy": training.accuracies}
    training.save_model()
    return run.build(base.name, **settings, steps=tuner.steps, best_epoch=training.best_epoch)


def move_checkpoints(output: OutputFolder) -> None:
    """The last step of all, since a run that resumes cannot make the early checkpoints again."""
    if (checkpoints := output.work / "model" / "checkpoints").exists():
        checkpoints.rename(output.path / checkpoints.name)


def _classifier(base: TextModel, target: Target, freeze: int, seed: int) -> Any:
    config, tokenizer = copy.deepcopy(base.config), base.tokenizer
    if config.model_type == "reformer":
        raise InputError(f"{base.name}: Reformer trains at fixed lengths only, not on sentences.")
    config.id2label = dict(enumerate(target.classes[: target.known]))
    config.label2id = {name: index for index, name in config.id2label.items()}
    config.problem_type = "single_label_classification"
    if getattr(config.get_text_config(), "pad_token_id", None) is None:
        choices = (tokenizer.pad_token_id, tokenizer.eos_token_id, 0)
        config.get_text_config().pad_token_id = next(own for own in choices if own is not None)
    with seeded(seed):
        kind, name = transformers.AutoModelForSequenceClassification, base.name
        model = loading.load_weights(kind, name, new_head=True, config=config, dtype=torch.float32)
        _match_head(model, base.config, target.classes[: target.known])
    if freeze:
        path = blocks_path(model.base_model, base.depth)
        if path is None or freeze > base.depth:
            most = base.depth if path else 0
            raise InputError(f"--freeze can be at most {most} for {base.name}.")
        for name, weight in model.base_model.named_parameters():
            if name.startswith(f"{path}."):
                break
            weight.requires_grad_(False)  # what comes before the blocks
        model.base_model.get_submodule(path)[:freeze].requires_grad_(False)
    return model.to(base.device)


@torch.no_grad()
def _match_head(model: Any, saved: Any, classes: tuple[str, ...]) -> None:
    """A saved classifier's head loads whenever its size fits, whatever its rows stood for."""
    has_head = any(name.endswith("SequenceClassification") for name in saved.architectures or ())
    if not has_head or len(saved.id2label) != len(classes):
        return
    *_, head = (part for part in model.modules() if isinstance(part, torch.nn.Linear))
    rows = {name: row for row, name in saved.id2label.items()}
    for weight in head.parameters():
        if rows.keys() == set(classes):
            weight.copy_(weight[[rows[name] for name in classes]])
        else:
            weight.normal_(std=0.02 if weight.ndim > 1 else 0)


class FineTuner:
    """AdamW with a linear rise and fall, on float32 weights."""

    def __init__(
        self,
        model: Any,
        train: Sequence[Tensor],
        labels: Tensor,
        recipe: Recipe,
        dtype: torch.dtype,
    ) -> None:
        self.model, self._train, self._labels = model, train, labels
        self.recipe, self._dtype = recipe, dtype
        self._plan = [batch for epoch in range(recipe.epochs) for batch in self._batches(epoch)]
        self.steps = len(self._plan)
        matrices = [weight for weight in model.parameters() if weight.ndim > 1]
        others = [weight for weight in model.parameters() if weight.ndim <= 1]
        groups: list[dict[str, Any]] = [{"params": matrices}, {"params": others, "weight_decay": 0}]
        self._optimiser = torch.optim.AdamW(groups, weight_decay=0.01, fused=True)

    def _batches(self, epoch: int) -> list[list[int]]:
        random, size = np.random.default_rng([self.recipe.seed, epoch]), self.recipe.batch_size
        order, batches = random.permutation(len(self._train)).tolist(), []
        for start in range(0, len(order), size * _POOL):
            pool = sorted(order[start : start + size * _POOL], key=lambda i: len(self._train[i]))
            batches += [pool[first : first + size] for first in range(0, len(pool), size)]
        return [batches[index] for index in random.permutation(len(batches))]

    def step(self, number: int) -> float:
        """Take step `number`, counting from 0, and return its loss."""
        rise = max(1, round(_WARM_UP * self.steps))
        share = min((number + 1) / rise, (self.steps - number) / max(1, self.steps - rise))
        for group in self._optimiser.param_groups:
            group["lr"] = self.recipe.learning_rate * share
        members = self._plan[number]
        self.model.train()
        seed = self.recipe.seed * 1_000_003 + number  # dropout's, to resume exactly
        with seeded(seed, self.model.device):
            logits = self._logits([self._train[index] for index in members])
            loss = cross_entropy(logits, self._labels[members].to(logits.device))
            loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self._optimiser.step()
        self._optimiser.zero_grad()
        return loss.item()

    @torch.no_grad()
    def predict(self, sentences: Sequence[Tensor]) -> Tensor:
        self.model.eval()
        order = torch.tensor([len(ids) for ids in sentences]).argsort(stable=True)
        parts = order.split(self.recipe.batch_size)
        logits = [self._logits([sentences[index] for index in part]) for part in parts]
        return torch.cat(logits).argmax(1).cpu()[order.argsort()]

    def _logits(self, batch: list[Tensor]) -> Tensor:
        config, device = self.model.config, self.model.device
        side = "left" if config.model_type == "xlnet" else "right"  # XLNet reads its last position
        ids = pad_sequence(batch, True, config.get_text_config().pad_token_id, side)
        mask = pad_sequence([torch.ones_like(own) for own in batch], True, 0, side)
        with torch.autocast(device.type, self._dtype, enabled=self._dtype != torch.float32):
            out = self.model(input_ids=ids.to(device), attention_mask=mask.to(device))
        logits: Tensor = out.logits.float()
        return logits

    def weights(self) -> dict[str, Tensor]:
        return {f"weights/{name}": weight.data for name, weight in self.model.named_parameters()}

    def state(self) -> dict[str, Tensor]:
        moments = self._optimiser.state_dict()["state"]
        flat = {
            f"adam/{i}/{key}": value for i, own in moments.items() for key, value in own.items()
        }
        return self.weights() | flat

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """From `state()`, or from `weights()` alone."""
        for name, weight in self.weights().items():
            weight.copy_(state[name])
        moments: dict[int, dict[str, Tensor]] = {}
        for name in (name for name in state if name.startswith("adam/")):
            _, index, key = name.split("/")
            moments.setdefault(int(index), {})[key] = state[name].clone()
        self._optimiser.load_state_dict(self._optimiser.state_dict() | {"state": moments})


class _Training:
    """Training in a hidden folder, whose model moves out only when it is finished."""

    def __init__(
        self, output: OutputFolder, tuner: FineTuner, tokenizer: Any, job: _Job, overwrite: bool
    ) -> None:
        self._out, self.folder = output.path, output.work
        self._tuner, self._tokenizer, self._job = tuner, tokenizer, job
        self.losses: list[float] = []
        self.accuracies: list[float] = []
        record = self.folder / "run.json"
        is_resumed = is_same_job(record, job, overwrite=overwrite)
        output.start(resume=is_resumed)
        if is_resumed:
            stored = read_json(record, "losses", "accuracies")
            self.losses, self.accuracies = stored["losses"], stored["accuracies"]
            self._tuner.restore(safetensors.torch.load_file(self._file("state", len(self.losses))))

    @property
    def best_epoch(self) -> int:
        return int(np.argmax(self.accuracies)) + 1

    def run(self, dev: list[Tensor], labels: Tensor) -> None:
        """To the end, and then back to the weights of the epoch that was best on dev."""
        tuner, saved, count = self._tuner, time.monotonic(), self._tuner.recipe.checkpoints
        marks = {round(n * tuner.steps / count) for n in range(count + 1) if count}
        if 0 in marks and not self.losses:
            self._export("checkpoints/step-0")
        with progress_bar("Fine-tuning", tuner.steps, done=len(self.losses)) as advance:
            for step in range(len(self.losses) + 1, tuner.steps + 1):
                self.losses.append(tuner.step(step - 1))
                if not math.isfinite(self.losses[-1]):
                    raise InputError(f"The loss diverged at step {step}. Lower --learning-rate.")
                if step in marks:
                    self._export(f"checkpoints/step-{step}")
                if step % (tuner.steps // tuner.recipe.epochs) == 0:
                    self.accuracies.append(float((tuner.predict(dev) == labels).double().mean()))
                    if self.accuracies[-1] > max(self.accuracies[:-1], default=-1):
                        self._write(tuner.weights(), self._file("epoch", len(self.accuracies)))
                if time.monotonic() - saved > SAVE_SECONDS:
                    self._save()
                    saved = time.monotonic()
                advance(1)
        tuner.restore(safetensors.torch.load_file(self._file("epoch", self.best_epoch)))

    def save_model(self) -> None:
        self._export(".")
        out, checkpoints = self._out, self.folder / "model" / "checkpoints"
        made = set(checkpoints.parent.iterdir()) - {checkpoints}
        # Some tokenizers have further files of their own.
        move_aside(out, [path.name for path in made if (out / path.name).exists()])
        for path in made:
            path.rename(out / path.name)

    def _file(self, kind: str, number: int) -> Path:
        return self.folder / f"{kind}-{number}.safetensors"

    def _save(self) -> None:
        """The record names the state, so it is written after it, and the old state goes last."""
        state = self._file("state", len(self.losses))
        self._write(self._tuner.state(), state)
        record = {"job": self._job, "losses": self.losses, "accuracies": self.accuracies}
        write_json(self.folder / "run.json", record)
        for old in set(self.folder.glob("state-*")) - {state}:
            old.unlink()

    def _write(self, tensors: dict[str, Tensor], path: Path) -> None:
        with writing(self.folder):
            safetensors.torch.save_file({k: v.contiguous() for k, v in tensors.items()}, path)

    def _export(self, name: str) -> None:
        with writing(self.folder), loading.quiet_transformers():
            self._tuner.model.save_pretrained(self.folder / "model" / name)
            self._tokenizer.save_pretrained(self.folder / "model" / name)
