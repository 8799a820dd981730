"""Every architecture gives the vectors that a plain loop over single sentences gives."""

import copy

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from probes_kit import (
    ARCHITECTURES,
    conllu,
    save,
    tiny,
    tokenizer,
    write,
)

from probes import InputError
from probes.corpus import Splits, split_text
from probes.features import alignment
from probes.features.activations import load_features, word_vectors
from probes.features.models import TextModel
from probes.features.options import FeatureSettings
from probes.readers.corpora import read_corpus
from probes.studies.attention_heads import word_maps

EXACT = {"dtype": "float32", "device": "cpu"}


def one_at_a_time(model, tokenizer, sentences, pooling, is_causal):
    """With transformers' own pre-split words and word_ids, and none of our alignment."""
    rows = []
    for sentence in sentences:
        is_bytes = "Ġ" in tokenizer.get_vocab()
        encoded = tokenizer(
            [" " * is_bytes + word for word in sentence.words], is_split_into_words=True
        )
        ids, owners = encoded["input_ids"], encoded.word_ids()
        if is_causal and owners[0] is not None:
            ids, owners = [tokenizer.bos_token_id, *ids], [None, *owners]
        with torch.no_grad():
            states = model(input_ids=torch.tensor([ids]), output_hidden_states=True).hidden_states
        for word in range(len(sentence.words)):
            own = [place for place, owner in enumerate(owners) if owner == word]
            own = {"first": own[:1], "last": own[-1:], "mean": own}[pooling]
            rows.append(torch.stack([state[0, own].mean(0) for state in states]))
    return torch.stack(rows, 1)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_batched_features_equal_one_sentence_features(name, corpora, tmp_path):
    model, tokenizer = tiny(name)
    save((model, tokenizer), tmp_path)
    is_causal = ARCHITECTURES[name][2]
    # A folder's tokenizer is rebuilt as its model type's own, so the oracle must use that one.
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    features = load_features(tmp_path, corpora, FeatureSettings(**EXACT))
    assert features.about["pooling"] == ("last" if is_causal else "mean")
    if name == "reformer":
        model, _ = tiny(name, hash_seed=0, num_buckets=2)
    alone = one_at_a_time(
        model.encoder if name == "t5" else model,
        tokenizer,
        corpora.test.sentences,
        features.about["pooling"],
        is_causal,
    )
    assert features.layers == [0, 1, 2, 3]
    for layer in features.layers:
        torch.testing.assert_close(features.layer(layer).test, alone[layer], atol=2e-5, rtol=1e-4)
    assert not torch.allclose(alone[3], alone[2], atol=1e-3)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_stopping_early_changes_no_layer_and_causality_is_judged_rightly(name):
    network = TextModel(tiny(name), **EXACT)
    ids = torch.tensor([[5, 9, 7, 8], [5, 9, 7, 11]])
    network.hidden_states(ids, [0])
    early, whole = network.hidden_states(ids, [0, 1]), network.hidden_states(ids, [0, 1, 2, 3])
    assert torch.equal(early[1], whole[1])
    sees_ahead = not torch.allclose(whole[3][0, 0], whole[3][1, 0], atol=1e-6, rtol=0)
    assert network.is_causal == (not sees_ahead) == ARCHITECTURES[name][2]


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_bfloat16_is_close_to_float32(name):
    networks = [TextModel(tiny(name), dtype, "cpu") for dtype in ("bfloat16", "float32")]
    encoded = alignment.encode(networks[0], [split_text("the film is good", 1)], FeatureSettings())
    (narrow,), (wide,) = (word_vectors(own, encoded, [3], "mean") for own in networks)
    assert narrow.dtype == torch.bfloat16
    assert torch.cosine_similarity(narrow.float(), wide).min() > 0.99


@pytest.mark.parametrize("pooling", ["first", "last", "mean"])
def test_each_pooling(pooling, corpora):
    pair = tiny("roberta")
    features = load_features(pair, corpora, FeatureSettings(pooling=pooling, layers=[-1], **EXACT))
    alone = one_at_a_time(*pair, corpora.test.sentences, pooling, False)
    torch.testing.assert_close(features.layer(3).test, alone[3], atol=2e-5, rtol=1e-4)


def test_a_sentences_first_vector_is_its_class_tokens(corpora):
    model, tokenizer = tiny()
    options = FeatureSettings(pooling="first", unit="text", **EXACT)
    rows = load_features((model, tokenizer), corpora, options).layer(3).test
    own = model(torch.tensor([tokenizer(corpora.test.sentences[4].text)["input_ids"]]))
    assert len(rows) == len(corpora.test.sentences)
    torch.testing.assert_close(rows[4], own.last_hidden_state[0, 0])


def test_the_callers_model_is_left_as_it_was(corpora):
    model, tokenizer = tiny("gpt2", transformers.AutoModelForCausalLM)
    before = copy.deepcopy(model.train().state_dict())
    features = load_features(
        (model, tokenizer), corpora, FeatureSettings(dtype="bfloat16", layers=[3])
    )
    assert features.layer(3).test.dtype == torch.bfloat16
    assert "final norm" in features.notes[-1]
    assert model.training
    assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items())


def test_outliers_past_float16_are_refused_and_fit_bfloat16(corpora):
    model, tokenizer = tiny("gpt2")
    model.h[0].mlp.c_proj.bias.data[0] = 1e5
    with pytest.raises(InputError, match="nan or inf at layer 1 in float16"):
        load_features((model, tokenizer), corpora, FeatureSettings(dtype="float16", layers=[1]))
    kept = load_features((model, tokenizer), corpora, FeatureSettings(dtype="bfloat16", layers=[1]))
    assert kept.layer(1).test[:, 0].float().mean() == pytest.approx(1e5, rel=0.01)


def spelt(network, sentence, **options):
    (found,) = alignment.encode(network, [sentence], FeatureSettings(**options))
    tokens = network.tokenizer.convert_ids_to_tokens(found.ids)
    return found, ["".join(tokens[first:past]) for first, past in found.spans]


def test_surface_text_is_fed_and_shared_or_missing_pieces_are_counted(tmp_path):
    text = conllu("do/0/X/root/SpaceAfter=No n't/1 \u200b/1 film/1/X/dep/SpaceAfter=No ./1")
    corpus, network = read_corpus(write(tmp_path / "a.conllu", text)), TextModel(tiny(), **EXACT)
    found, words = spelt(network, corpus.sentences[0])
    assert words == ["don", "don't", "t", "film", "."]
    assert (found.sharing, found.without_token) == (2, 1)
    assert spelt(network, corpus.sentences[0], feed="words")[1][:2] == ["d##o", "n't"]
    assert alignment.tokenize(network, corpus, FeatureSettings()).notes == [
        "a.conllu: 1 words have no token, and take a neighbour's.",
        "a.conllu: 2 words share a token with another word.",
    ]


def test_a_decoder_gets_one_start_token_and_split_words_get_their_space():
    sentence = split_text("the film", 1)
    gpt2, llama = (TextModel(tiny(name), **EXACT) for name in ("gpt2", "llama"))
    assert spelt(gpt2, sentence)[1] == ["the", "Ġfilm"]
    assert spelt(gpt2, sentence, feed="words")[1] == ["Ġthe", "Ġfilm"]
    assert [spelt(own, sentence)[0].ids.count(2) for own in (gpt2, llama)] == [1, 1]
    assert spelt(gpt2, sentence, start_token=False)[0].ids.count(2) == 0


def test_text_that_looks_like_a_special_token_stays_text():
    found, words = spelt(TextModel(tiny(), **EXACT), split_text("the </s> film", 1))
    assert words == ["the", "</s>", "film"]
    assert found.ids.count(3) == 1


@pytest.mark.parametrize(("name", "limit"), [("bert", 12), ("roberta", 10)])
def test_a_long_sentence_is_refused_with_its_line_or_counted(name, limit, tmp_path):
    network = TextModel(tiny(name, max_position_embeddings=12), **EXACT)
    lines = (f"(2 {'(2 the) ' * count})\n" for count in (limit - 2, limit - 1))
    corpus = read_corpus(write(tmp_path / "long.txt", "".join(lines)))
    with pytest.raises(InputError, match=rf"long.txt, line 2: .* {limit + 1} tokens.* 1 of 2"):
        alignment.tokenize(network, corpus, FeatureSettings(feed="words"))
    assert "module" not in vars(network)
    options = FeatureSettings(feed="words", skip_long=True)
    _, encoded, notes = alignment.tokenize(network, corpus, options)
    assert "1 of 2 sentences exceed" in notes[0]
    (vectors,) = word_vectors(network, encoded, [3], "mean")
    assert len(vectors) == limit - 2


def test_missing_weights_and_a_missing_tokenizer_are_errors(corpora, tmp_path):
    model, tokenizer = tiny()
    model.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="has no tokenizer"):
        load_features(tmp_path, corpora, FeatureSettings())
    tokenizer.save_pretrained(tmp_path)
    weights = {
        k: v.clone() for k, v in model.state_dict().items() if "layer.1.output.dense" not in k
    }
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=r"2 weights are missing.*layer\.1\.output"):
        load_features(tmp_path, corpora, FeatureSettings())


@pytest.mark.parametrize("name", ["bert", "gpt2", "llama", "t5", "xlnet"])
def test_attention_is_summed_to_a_word_and_averaged_from_it(name):
    model, _ = tiny(name, attn_implementation="eager")
    network = TextModel(
        tiny(name), **EXACT
    )  # with SDPA where there is a choice, which gives no maps
    (found,) = alignment.encode(
        network, [split_text("the filming is goodish", 1)], FeatureSettings()
    )
    model = model.encoder if name == "t5" else model
    raw = torch.cat(model(torch.tensor([found.ids]), output_attentions=True).attentions).detach()
    (maps,) = word_maps(network, [found])
    assert max(past - first for first, past in found.spans) > 1
    for (i, j), _ in np.ndenumerate(maps[0, 0]):
        block = raw[:, :, slice(*found.spans[i]), slice(*found.spans[j])]
        torch.testing.assert_close(maps[:, :, i, j], block.sum(3).mean(2))


def test_reformer_has_no_attention_maps():
    with pytest.raises(InputError, match="no attention map"):
        TextModel(tiny("reformer"), **EXACT).attentions(torch.tensor([[5, 6, 7]]))


def test_static_vectors_fall_back_to_lower_case_then_zeros(tmp_path):
    corpus = read_corpus(
        write(tmp_path / "a.txt", "(2 (2 The) (2 8\xa01/2) (2 Odd) (2 odd) (2 new))")
    )
    file = write(tmp_path / "v.vec", "5 2\nthe 1 2 \n8\xa01/2 3 4\nodd 5 6\nOdd 7 8\n. . . 9 9\n")
    features = load_features(file, Splits(*[corpus] * 3), FeatureSettings())
    assert features.layer(0).test.tolist() == [[1, 2], [3, 4], [7, 8], [5, 6], [0, 0]]
    assert "lacks 1 of 5" in features.notes[0]
    means = load_features(file, Splits(*[corpus] * 3), FeatureSettings(unit="text"))
    assert means.layer(0).test[0].tolist() == pytest.approx([3.2, 4.0])


def test_arrays_come_from_a_folder_and_must_fit_the_data(corpora, tmp_path):
    random = np.random.default_rng(0)
    arrays = corpora.map(lambda c: random.normal(size=(2, sum(c.lengths), 3)).astype("f2"))
    for split, array in arrays._asdict().items():
        np.save(tmp_path / f"{split}.npy", array)
    assert np.array_equal(
        load_features(tmp_path, corpora, FeatureSettings()).layer(1).dev, arrays.dev[1]
    )
    np.save(tmp_path / "test.npy", arrays.test[:, 1:])
    with pytest.raises(
        InputError, match=rf"test.npy has shape.* {sum(corpora.test.lengths)} words"
    ):
        load_features(tmp_path, corpora, FeatureSettings())
    arrays.dev[1, 2, 0] = np.nan
    with pytest.raises(InputError, match="dev array holds nan"):
        load_features(arrays._asdict(), corpora, FeatureSettings())


def test_random_weights_are_seeded_and_leave_the_global_generator_alone(bert):
    network, state = TextModel(bert, "float32", "cpu"), torch.get_rng_state()
    digests = [network.randomised(seed).weights_digest for seed in (1, 1, 2)]
    assert digests[0] == digests[1] != digests[2] != network.weights_digest
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("kind", ["xlm-roberta-xl", "data2vec-text", "roberta-prelayernorm", "esm"])
def test_the_length_limit_of_robertas_relatives_is_the_real_one(kind):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 9}
    config = transformers.AutoConfig.for_model(
        kind, **sizes, intermediate_size=8, max_position_embeddings=10, pad_token_id=1
    )
    pair = transformers.AutoModel.from_config(config), tokenizer("bytes")
    network = TextModel(pair, "float32", "cpu")
    network.hidden_states(torch.full((1, network.max_tokens), 5), [1])
    assert network.max_tokens == 8
