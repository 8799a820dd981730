"""Tune a model on sentence labels, so that probes can show what tuning changes."""

import copy
from typing import Any

import numpy as np
import torch
import transformers

from probes._common.errors import InputError, check_at_least
from probes._common.files import PathLike
from probes._common.output import OutputFolder
from probes.corpus import Splits
from probes.features import loading, pieces
from probes.features.network import Network, blocks_path
from probes.features.options import Dtype, Extraction
from probes.features.sources import require_network, settled
from probes.method import baselines
from probes.method.targets import Target, sentence_labels
from probes.method.tuning import Recipe, Tuner
from probes.readers.corpora import read_splits
from probes.results import MODEL, Result
from probes.studies.label_checks import check_sentence_labels
from probes.studies.ledger import Ledger, described
from probes.studies.probing import Scorer
from probes.studies.tuning_run import TUNED_FILES, TuningRun


def finetune(
    model: PathLike,
    train: PathLike,
    dev: PathLike,
    test: PathLike,
    *,
    out: PathLike,
    label: str | None = None,
    text_column: str | None = None,
    epochs: int = 3,
    batch_size: int = 32,
    learning_rate: float = 3e-5,
    freeze: int = 0,
    checkpoints: int = 0,
    dtype: Dtype = "auto",
    skip_long: bool = False,
    keep_overlap: bool = False,
    seed: int = 0,
    device: str = "auto",
    overwrite: bool = False,
) -> Result:
    """Save the epoch that is best on dev in `out`, as a Hugging Face classifier.

    `freeze` layers at the bottom, and with them the embeddings, are not trained. `checkpoints`
    evenly spaced ones, and the start, go to `out/checkpoints` for a sweep.
    """
    options = Extraction.of({"dtype": dtype, "skip_long": skip_long}, whole_sentences=True)
    check_at_least(1, epochs=epochs, batch_size=batch_size)
    check_at_least(0, freeze=freeze, checkpoints=checkpoints, seed=seed)
    if not 0 < learning_rate < 1:
        raise InputError(f"learning_rate must be between 0 and 1, not {learning_rate}.")
    if dtype == "float16" or isinstance(model, tuple):
        raise InputError("Tuning takes a model's name or folder, and float32 or bfloat16.")
    inputs = (model, train, dev, test)
    with OutputFolder(out, "finetune", TUNED_FILES, inputs=inputs, overwrite=overwrite) as folder:
        ledger = Ledger(seed)
        corpora, ledger.notes = read_splits(
            Splits(train, dev, test),
            label=label,
            text_column=text_column,
            keep_overlap=keep_overlap,
        )
        check_sentence_labels(corpora, label)
        network = Network(require_network(model, "finetune"), dtype, device)
        options = settled(network, corpora.train, options)
        corpora, encoded, notes = pieces.admit_splits(network, corpora, options)
        ledger.notes += notes
        ids = encoded.map(lambda sentences: [torch.tensor(own.ids) for own in sentences])
        target = Target.of(label or "label", corpora.map(sentence_labels))
        ledger.notes += target.notes_on_unseen()
        recipe = Recipe(int(epochs), int(batch_size), learning_rate, ledger.seed)
        tuner = Tuner(
            _classifier(network, target, freeze, ledger.seed),
            ids.train,
            target.labels.train,
            recipe,
            network.dtype,
        )
        data = described(corpora._asdict())
        settings = vars(recipe) | {
            "freeze": freeze,
            "checkpoints": checkpoints,
            "dtype": loading.dtype_name(network.dtype),
        }
        settings |= {"weights": loading.weights_digest(tuner.model.base_model)}
        run = TuningRun(folder, tuner, network.tokenizer)
        digests = {split: own["digest"] for split, own in data.items()}
        digests["the config or tokenizer"] = network.setup_digest
        run.begin(settings | digests, overwrite=overwrite)
        run.train(epochs, checkpoints, ids.dev, target.labels.dev)

        scorer = Scorer(ledger, np.arange(len(ids.test)), selects_on_test=False)
        texts = corpora.map(lambda corpus: [sentence.words for sentence in corpus.sentences])
        scorer.baseline(target, MODEL, tuner.predict(ids.test))
        scorer.baseline(target, "majority", baselines.majority(len(ids.test)))
        scorer.baseline(
            target, "word lookup", baselines.bag_of_words(target, texts.train, texts.test)
        )
        ledger.details |= {"losses": run.losses, "dev accuracy": run.accuracies}
        settings |= {"steps": tuner.steps, "best_epoch": int(np.argmax(run.accuracies)) + 1}
        settings["keep_overlap"] = keep_overlap  # not in the job: the digests show what it changes
        result = ledger.result("finetune", network.name, data, settings)
        run.deliver(result)
        return result


def _classifier(network: Network, target: Target, freeze: int, seed: int) -> Any:
    config, tokenizer = copy.deepcopy(network.config), network.tokenizer
    if config.model_type == "reformer":
        raise InputError(
            f"{network.name}: Reformer trains at fixed lengths only, not on sentences."
        )
    config.id2label = dict(enumerate(target.classes[: target.known]))
    config.label2id = {name: index for index, name in config.id2label.items()}
    config.problem_type = "single_label_classification"
    if getattr(config.get_text_config(), "pad_token_id", None) is None:
        choices = (tokenizer.pad_token_id, tokenizer.eos_token_id, 0)
        config.get_text_config().pad_token_id = next(own for own in choices if own is not None)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        kind = transformers.AutoModelForSequenceClassification
        model = loading.load_weights(
            kind, network.name, new_head=True, config=config, dtype=torch.float32
        )
        _match_head(model, network.config, target.classes[: target.known])
    if freeze:
        path = blocks_path(model.base_model, network.depth)
        if path is None or freeze > network.depth:
            most = network.depth if path else 0
            raise InputError(f"--freeze can be at most {most} for {network.name}.")
        for name, weight in model.base_model.named_parameters():
            if name.startswith(f"{path}."):
                break
            weight.requires_grad_(False)  # what comes before the blocks
        model.base_model.get_submodule(path)[:freeze].requires_grad_(False)
    return model.to(network.device)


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
