"""Linear probes that are solved exactly: logistic and ridge regression, and difference of means."""

from collections.abc import Iterator

import numpy as np
import scipy.optimize
import torch
from torch import Tensor

from probes.methods.readouts import Readout
from probes.methods.rows import Rows, blocks, moments, take
from probes.metrics import Floats

# As scikit-learn's C: the loss is summed over rows, and the penalty is |weights|² / 2C.
PENALTIES = (1e-4, 1e-3, 1e-2, 1e-1, 1.0)
_HELD_BYTES = 2**28  # of standardised rows. More than that are read again in each step
_STOP = {"maxiter": 500, "gtol": 1e-5, "ftol": 1e-8}


class Regression:
    """Logistic, or ridge if the labels are floats. Each solution starts from the one before."""

    def __init__(self, rows: Rows, labels: Tensor, classes: int, device: torch.device) -> None:
        self._rows, self._device = rows, device
        self._mean, self._deviation = (own.to(device) for own in moments(rows))
        self._is_numeric = labels.is_floating_point()
        self._offset, self._scale = 0.0, 1.0
        if self._is_numeric:
            self._offset, self._scale = float(labels.mean()), float(labels.std())
            labels = ((labels - self._offset) / self._scale).float()
        self._labels = labels
        # Two classes share one logit, as in scikit-learn.
        self._solution: Floats = np.zeros((classes if classes > 2 else 1, rows.shape[1] + 1))
        is_small = 4 * rows.shape[0] * rows.shape[1] <= _HELD_BYTES
        self._held = list(self._blocks()) if is_small else None

    def solve(self, c: float) -> tuple[Readout, int]:
        """With the steps that it took."""
        start = self._solution.ravel()
        found = scipy.optimize.minimize(self._loss, start, (c,), "L-BFGS-B", True, options=_STOP)
        self._solution = found.x.reshape(self._solution.shape)
        table = self._mean.new_tensor(self._solution.astype("f4"))
        if len(table) == 1 and not self._is_numeric:
            table = torch.cat([-table, table]) / 2
        readout = Readout(self._mean, self._deviation, (table[:, :-1],), (table[:, -1],))
        return readout.rescaled(self._scale, np.array([self._offset])), int(found.nit)

    def _blocks(self) -> Iterator[tuple[Tensor, Tensor]]:
        for index in blocks(len(self._labels)):
            block = take(self._rows, index).to(self._device).float()
            yield block.sub_(self._mean).div_(self._deviation), self._labels[index].to(self._device)

    def _loss(self, flat: Floats, c: float) -> tuple[float, Floats]:
        """And its gradient, by hand: autograd costs more than these products."""
        values = flat.reshape(self._solution.shape)
        table = self._mean.new_tensor(values.astype("f4"))
        total, slopes = 0.0, torch.zeros_like(table)
        for block, labels in self._held or self._blocks():
            outputs = torch.addmm(table[:, -1:], table[:, :-1], block.T)
            if self._is_numeric:
                errors = outputs - labels
                losses = errors.square() / 2
            elif len(table) == 1:
                errors = outputs.sigmoid() - labels
                losses = torch.nn.functional.softplus(outputs * (1 - 2 * labels))
            else:
                logs = outputs.log_softmax(0)
                is_own = labels == torch.arange(len(table), device=self._device)[:, None]
                errors, losses = logs.exp() - is_own.float(), -logs.gather(0, labels[None])
            total += float(losses.cpu().double().sum())
            slopes[:, :-1] += errors @ block
            slopes[:, -1] += errors.sum(1)
        weights, gradient = values[:, :-1], slopes.cpu().double().numpy()
        gradient[:, :-1] += weights / c
        count = len(self._labels)
        return (total + np.square(weights).sum() / (2 * c)) / count, gradient.ravel() / count


def directions(rows: Rows, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """The rows' mean, and each class's mean less that of the other classes: [classes, width].

    For a number it is one direction: how the mean moves over two standard deviations of it.
    """
    mean = moments(rows)[0]
    sums = torch.zeros(max(classes, 1), len(mean))
    if labels.is_floating_point():
        standard = ((labels - labels.mean()) / labels.std()).float()
        for index in blocks(len(labels)):
            sums += standard[index] @ (take(rows, index).float() - mean)
        return mean, 2 * sums / len(labels)
    for index in blocks(len(labels)):
        sums.index_add_(0, labels[index], take(rows, index).float() - mean)
    sizes = labels.bincount()[:, None]
    return mean, sums / sizes + sums / (len(labels) - sizes)


def mean_difference(rows: Rows, labels: Tensor, classes: int) -> Readout:
    """The nearest class mean, in the activations' own units. Calibration gives it its scale."""
    mean, apart = directions(rows, labels, classes)
    shares = labels.bincount() / len(labels)
    centres = apart * (1 - shares[:, None])
    lengths = centres.square().sum(1)
    size = lengths.mean().clamp(min=1e-20)
    bias = shares.log() - lengths / size / 2
    return Readout(mean, torch.ones_like(mean), (centres / size,), (bias,))
