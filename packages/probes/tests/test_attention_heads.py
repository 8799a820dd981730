"""`heads` finds a planted head, and refuses a model that has no maps."""

import pytest
import torch
import transformers
from PIL import Image
from probes_kit import conllu, tiny, tokenizer, write

import probes
from probes.readers.corpora import read_corpus


def next_piece_model():
    """A BERT whose head 2-2 attends to the next position, and whose other heads are flat."""
    model, tokenizer = tiny(hidden_size=128, max_position_embeddings=64)
    for name, weight in model.named_parameters():
        weight.data.fill_(float("LayerNorm.weight" in name))
    model.embeddings.position_embeddings.weight.data = torch.eye(64, 128)
    attention = model.encoder.layer[1].attention.self
    attention.query.weight.data[64:, :64] = torch.eye(64).roll(1, 0)
    attention.key.weight.data[64:, :64] = torch.eye(64)
    return model, tokenizer


def test_heads_finds_a_planted_head_in_both_directions(tmp_path):
    # det points at the next word, fixed at the one before, and far at neither.
    for split, word in (("dev", "film"), ("test", "filming")):
        line = f"is/4/X/far good/4/X/far the/4/X/det {word}/0/X/root story/4/X/fixed"
        write(tmp_path / f"{split}.conllu", conllu(line, line.replace("good", "dull")))
    files = tmp_path / "dev.conllu", tmp_path / "test.conllu"
    result = probes.heads(
        next_piece_model(), *files, min_arcs=2, dtype="float32", out=tmp_path / "o"
    )
    assert result.best("det").variant == "head 2-2, dependent to head"
    assert result.best("fixed").variant == "head 2-2, head to dependent"
    assert result.best("det").value == result.best("fixed").value == 1
    offsets = {name: result.best(name, condition="offset") for name in ("det", "fixed", "far")}
    assert [(own.variant, own.value) for own in offsets.values()] == [
        ("+1", 1),
        ("-1", 1),
        ("+2", 0.5),
    ]
    assert result.arrays["det by head"][0, 1, 1] == 1


def test_heads_scores_apart_the_arcs_that_a_decoder_cannot_see(ud):
    result = probes.heads(tiny("gpt2"), ud.dev, ud.test, min_arcs=1000)
    found, sentences = result.details["relations"]["all arcs"], read_corpus(ud.test).sentences
    ahead = sum(head > word for s in sentences for word, head in enumerate(s.parents))
    is_upward = found["direction"] == "dependent to head"
    assert found["hidden arcs"] == (ahead if is_upward else found["arcs"] - ahead)
    on_visible = result.best("all arcs", "accuracy on visible arcs").value
    expected = on_visible * (1 - found["hidden arcs"] / found["arcs"])
    assert result.best("all arcs").value == pytest.approx(expected)


@pytest.mark.usefixtures("quickly")
def test_a_diverged_checkpoint_is_refused_by_heads_and_vision(ud, tmp_path):
    model, own = tiny()
    model.encoder.layer[2].attention.self.query.weight.data.fill_(torch.nan)
    with pytest.raises(probes.InputError, match="nan or inf"):
        probes.heads((model, own), ud.dev, ud.test)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.ViTConfig(**sizes, intermediate_size=8, image_size=16, patch_size=8)
    viewer = transformers.ViTModel(config)
    viewer.embeddings.cls_token.data.fill_(torch.nan)
    viewer.save_pretrained(tmp_path / "vit")
    Image.new("RGB", (16, 16)).save(tmp_path / "a.png")
    with pytest.raises(probes.InputError, match="nan or inf"):
        probes.vision(tmp_path / "vit", tmp_path / "a.png")


@pytest.mark.usefixtures("quickly")
def test_heads_refuses_a_model_without_attention(ud):
    config = transformers.MambaConfig(vocab_size=400, hidden_size=8, num_hidden_layers=1)
    with pytest.raises(probes.InputError, match="no attention map"):
        probes.heads((transformers.MambaModel(config), tokenizer("bytes")), ud.dev, ud.test)
