"""What is written to `out`."""

import csv
from xml.etree import ElementTree

import numpy as np
import pytest
from probes_kit import SPLITS, conllu, splits, tiny, write

import probes
from probes.reports import figures


@pytest.mark.usefixtures("few_rounds")
def test_a_result_is_stored_whole(planted):
    result, out = planted
    loaded = probes.load_result(out)
    assert loaded.scores == result.scores
    with (out / "scores.csv").open() as file:
        values = [float(row["value"]) for row in csv.DictReader(file)]
    assert values == pytest.approx([score.value for score in result.scores], rel=1e-5)
    texts = {node.text for node in ElementTree.parse(out / "figures/heat-map.svg").iter()}
    assert f"{100 * result.best('root').value:.1f}" in texts
    assert (
        "http" not in (out / "index.html").read_text().replace("http-equiv", "").split("base64")[0]
    )


@pytest.mark.usefixtures("few_rounds")
@pytest.mark.slow
def test_sentences_too_long_to_draw_are_scored_and_the_page_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr("probes.methods.structural.MAX_ROUNDS", 1)
    for split in SPLITS:
        words = (f"{'ab'[n % 2]}/{n}/{'AB'[n % 2]}" for n in range(1, 101))
        write(tmp_path / f"{split}.conllu", conllu(f"{split}/0 {' '.join(words)}"))
    files, model = splits(tmp_path, "conllu"), tiny()
    for result in (
        probes.ancestors(model, *files, layers=[0], seeds=1, out=tmp_path / "ancestors"),
        probes.structure(model, *files, layers=[0], ranks=[2], out=tmp_path / "structure"),
        probes.heads(model, *files[1:], min_arcs=1, out=tmp_path / "heads"),
    ):
        page = (tmp_path / result.command / "index.html").read_text()
        assert result.scores
        assert "none is drawn" in page
        assert not result.details.get("example")
        assert not result.details.get("examples")


def test_a_chart_cuts_no_name():
    names = [f"some-organisation/a-very-long-name-of-a-model-135M-Instruct@step{n}" for n in (1, 2)]
    cells = figures.Cells(np.eye(2), names, ["0", "1"], [])
    lines = {name: figures.Curve([0, 1], [1, 2]) for name in names}
    for picture in (
        figures.heat_map("", "", cells, ("", "")),
        figures.curves("", "", lines, ("", "")),
    ):
        texts = ElementTree.fromstring(picture.svg).iterfind(".//{*}text")
        drawn = "".join(node.text or "" for node in texts)
        assert all(name in drawn for name in names)
