"""`compare` pairs the sentences of two runs."""

import pytest
from probes_kit import (
    noise_and,
    parent_sentiment,
)

import probes


@pytest.mark.usefixtures("few_rounds")
def test_compare_pairs_sentences(planted, sst, tmp_path):
    first, out = planted
    arrays = noise_and(sst, parent_sentiment)
    arrays["test"][1, :30] = 0  # the same run but for a few sentences
    second = probes.ancestors(arrays, *sst, levels=["parent1", "root"], seeds=2)
    result = probes.compare([out, second], out=tmp_path)
    change = result.best("parent1", condition="run 2")
    assert change.value == pytest.approx(
        second.best("parent1").value - first.best("parent1").value, abs=1e-6
    )
    assert change.low < change.value < 0
    f1 = result.best("parent1", "macro F1", "run 2")
    before, after = (own.best("parent1", "macro F1").value for own in (first, second))
    assert f1.low < f1.value == after - before < 0
    assert "parent1: macro F1" in (tmp_path / "index.html").read_text()
    (same,) = result.rows(target="root", layer=0)
    assert (same.low, same.value, same.high) == (0, 0, 0)
    swapped = sst.train, sst.test, sst.dev
    other = probes.ancestors(
        noise_and(swapped, parent_sentiment), *swapped, levels=["root"], seeds=1
    )
    with pytest.raises(probes.InputError, match="different test data"):
        probes.compare([first, other])
