"""LEACE agrees with EleutherAI's, and an edit reaches the layer that it names."""

import pytest
import torch
import transformers
from concept_erasure import LeaceEraser
from probes_kit import (
    accuracy,
    blobs,
    fit,
    tiny,
)

from probes.corpus import Splits
from probes.features.activations import load_features
from probes.features.options import FeatureSettings
from probes.methods.leace import LanguageModelLoss, fit_erasers
from probes.readers.corpora import read_corpus


def test_erasure_equals_eleutherais_and_a_random_one_leaves_the_concept():
    rows, target = blobs(gap=3)
    rows = rows.map(lambda own: (own - 50) / torch.logspace(-1, 2, 8))
    concept, random = fit_erasers(rows.train, target.labels.train, 0)
    labels = torch.nn.functional.one_hot(target.labels.train).double()
    theirs = LeaceEraser.fit(
        rows.train.double(), labels, shrinkage=False, constrain_cov_trace=False, svd_tol=1e-6
    )
    torch.testing.assert_close(
        concept(rows.test), theirs(rows.test.double()).float(), atol=2e-3, rtol=1e-3
    )
    assert concept.read.shape == random.read.shape == (8, 2)
    after = [
        accuracy(fit({0: rows.map(own)}, [target])[0, "blob"], target) for own in (concept, random)
    ]
    assert after[0] < 0.4
    assert after[1] > 0.9


@pytest.mark.parametrize("layer", [0, 2, 3])
def test_own_loss_is_the_models_and_tampering_reaches_each_layer(layer, ud):
    model, tokenizer = tiny("gpt2", transformers.AutoModelForCausalLM)
    corpus = read_corpus(ud.dev)
    features = load_features(
        (model, tokenizer), Splits(*[corpus] * 3), FeatureSettings(dtype="float32")
    )
    loss, seen = LanguageModelLoss(features, 0), []
    ids = torch.tensor([[2, *tokenizer(corpus.sentences[3].text)["input_ids"]]])
    own = model(ids, labels=ids, output_hidden_states=True)
    assert loss.intact.earned[3] / loss.intact.possible[3] == pytest.approx(
        own.loss.item(), rel=1e-5
    )
    zeroed = loss.with_edit(lambda vectors: seen.append(vectors.clone()) or 0 * vectors, layer)
    assert abs(zeroed.value - loss.intact.value) > 0.01
    assert (torch.cat(seen) - own.hidden_states[layer][0, -1]).norm(dim=1).min() < 1e-4
