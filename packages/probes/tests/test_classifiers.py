"""Probes find what is planted, nothing in noise, and agree with independent implementations."""

import pytest
import torch
from probes_kit import (
    CPU,
    accuracy,
    blobs,
    fit,
)
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.preprocessing import StandardScaler

from probes.corpus import Splits
from probes.methods.classifiers import ProbeGrid
from probes.methods.labels import Target
from probes.methods.rows import moments


def test_the_linear_probe_agrees_with_scikit_learn():
    rows, target = blobs()
    ours = fit({0: rows}, [target])[0, "blob"]
    scaler = StandardScaler().fit(rows.train)
    theirs = LogisticRegression().fit(scaler.transform(rows.train), target.labels.train)
    test = scaler.transform(rows.test)
    assert ours.converged
    assert 0.6 < accuracy(ours, target) < 0.95
    assert (ours.test.numpy() == theirs.predict(test)).mean() > 0.97
    assert ours.test_loss / 1000 == pytest.approx(
        log_loss(target.labels.test, theirs.predict_proba(test)), abs=0.015
    )


def test_the_thesis_protocol_is_a_plain_torch_loop():
    rows, target = blobs((320, 50, 200))
    rows = rows.map(lambda own: own / 300)
    start = ProbeGrid([0], [target], 8, probe="linear", seed=3, from_zero=False, device=CPU)
    plain = torch.nn.Linear(8, 3)
    plain.load_state_dict({"weight": start.weights[0][0], "bias": start.biases[0][0, :, 0]})
    optimiser, generator = (
        torch.optim.Adam(plain.parameters(), 1e-4),
        torch.Generator().manual_seed(3),
    )
    before = plain.weight.clone()
    for _ in range(5):
        for index in torch.randperm(320, generator=generator).split(64):
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(
                plain(rows.train[index]), target.labels.train[index]
            ).backward()
            optimiser.step()
    ours = fit({0: rows}, [target], "thesis", seed=3)[0, "blob"]
    loss = torch.nn.functional.cross_entropy(plain(rows.test), target.labels.test, reduction="sum")
    assert ours.steps == 25
    assert not torch.equal(before, plain.weight)
    assert ours.test_loss == pytest.approx(loss.item(), rel=1e-5)


@pytest.mark.parametrize(
    ("protocol", "probe"),
    [
        ("default", "linear"),
        ("thesis", "linear"),
        pytest.param("default", "mlp", marks=pytest.mark.slow),
    ],
)
def test_probes_trained_together_equal_those_trained_alone(protocol, probe):
    rows, target = blobs((400, 150, 150))
    layers = {
        2: rows,
        5: rows.map(lambda own: torch.randn(own.shape, generator=torch.manual_seed(1))),
    }
    parity = Target.of(
        "parity",
        target.labels.map(
            lambda y: [None if i % 5 == 0 else str(n % 2) for i, n in enumerate(y.tolist())]
        ),
    )
    targets = [target] if probe == "mlp" else [parity, target]
    together = fit(layers, targets, protocol, probe)
    for layer, own in ((n, t) for n in layers for t in targets):
        alone, joint = (
            fit({layer: layers[layer]}, [own], protocol, probe)[layer, own.name],
            together[layer, own.name],
        )
        assert alone.steps == joint.steps
        assert alone.test_loss == pytest.approx(joint.test_loss, rel=1e-4)
        assert torch.equal(alone.test, joint.test)
    if protocol == "default":
        assert len({own.steps for own in together.values()}) > 1
    assert (
        fit(layers, targets, protocol, probe, seed=1)[2, "blob"].test_loss
        != together[2, "blob"].test_loss
    )


@pytest.mark.parametrize("probe", ["linear", "mlp"])
def test_the_gradients_written_by_hand_are_autograds(probe):
    labels = torch.tensor([[0, 2, -1, 1, 1], [1, -1, 0, 0, 1]])[: 1 if probe == "mlp" else 2]
    targets = [Target(name, tuple(name), len(name), None) for name in ("abc", "ab")][: len(labels)]
    grid = ProbeGrid([0, 1], targets, 4, probe=probe, seed=0, from_zero=False, device=CPU)
    batch = torch.randn(2, 5, 4, generator=torch.manual_seed(0))
    grid.set_gradients(batch, labels)
    parameters = [own.requires_grad_() for own in grid.parameters()]
    loss = grid.losses(grid.activations(batch)[-1], labels).sum() / 5
    for own, expected in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
        assert expected.abs().max() > 1e-3
        torch.testing.assert_close(own.grad, expected)


@pytest.mark.slow
def test_only_the_hidden_layer_solves_xor_and_nothing_solves_noise():
    generator = torch.manual_seed(0)
    rows = Splits(*(torch.randn(size, 16, generator=generator) for size in (1000, 300, 1000)))
    xor = Target.of(
        "xor", rows.map(lambda own: list(map(str, (own[:, 0] * own[:, 1] > 0).tolist())))
    )
    noise = Target.of(
        "noise", rows.map(lambda own: list(map(str, torch.randint(2, (len(own),)).tolist())))
    )
    assert accuracy(fit({0: rows}, [xor])[0, "xor"], xor) < 0.6
    assert accuracy(fit({0: rows}, [xor], probe="mlp")[0, "xor"], xor) > 0.85
    assert accuracy(fit({0: rows}, [noise], probe="mlp")[0, "noise"], noise) == pytest.approx(
        0.5, abs=0.05
    )


def test_test_labels_never_reach_training():
    rows, target = blobs((300, 100, 100))
    other = Target(
        target.name, target.classes, 3, target.labels._replace(test=target.labels.test.flip(0))
    )
    assert torch.equal(*(fit({0: rows}, [own])[0, "blob"].test for own in (target, other)))


def test_moments_survive_a_huge_mean_and_a_constant_column():
    rows = torch.randn(5000, 3, generator=torch.manual_seed(0)) * torch.tensor([1, 0.01, 0]) + 3000
    mean, deviation = moments(rows)
    torch.testing.assert_close(mean, rows.double().mean(0).float())
    torch.testing.assert_close(deviation[:2], rows.double().std(0, correction=0)[:2].float())
    assert deviation[2] == 1
