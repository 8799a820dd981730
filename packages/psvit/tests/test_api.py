import json

import psvit_kit as kit
import pytest

import psvit


@pytest.mark.parametrize(
    ("layout", "order"),
    [
        pytest.param("GS+LT", "time-first", marks=pytest.mark.slow),
        pytest.param("LS+LT", "space-first", marks=pytest.mark.slow),
        ("LS+LT", "joint"),
    ],
)
def test_the_local_layouts_can_be_analysed(monkeypatch, layout, order):
    kit.shorten_fits(monkeypatch, 10)
    network = kit.plain_model(layout=layout, order=order, registers=4, global_layers=2)
    data = kit.STORED / "set"
    found = [psvit.probe(network, data), psvit.inspect(network, data)]
    found.append(psvit.intervene(network, data, steps=2, clips=2))
    json.dumps(found, allow_nan=False)
    changes = {row["part"]: row["change"] for row in found[2]["switched_off"]}
    assert len(changes) == (5 if order == "joint" else 9)
    # In local joint attention a register sees only its own past, and no patch sees it.
    assert (changes["registers"] == 0) == (order == "joint")
