"""Draw the README's picture from the operations' own gradients.

python benchmarks/kernels/picture.py
"""

import functools
from pathlib import Path

import torch
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

import psvit_kernels as kernels

SIDE, FRAMES, QUERY = 6, 3, 15
LOCAL = {"grid": (SIDE, SIDE), "radius": 1}
OPERATIONS = {
    "temporal": kernels.temporal_attention,
    "spatial": functools.partial(kernels.spatial_attention, **LOCAL),
    "space-time": functools.partial(kernels.spacetime_attention, **LOCAL),
}


def seen(operation):
    """(T, rows, cols): 1 for each value that reaches the query's output, and 2 for the query."""
    x = torch.zeros(1, FRAMES, SIDE * SIDE, 1, 1, requires_grad=True)
    operation(x.detach(), x.detach(), x)[0, -1, QUERY].backward()
    marks = (x.grad > 0).int().view(FRAMES, -1)
    marks[-1, QUERY] = 2
    return marks.view(FRAMES, SIDE, SIDE)


def main():
    figure = Figure((4.4, 3.9), layout="constrained")
    colours = ListedColormap(["#e5e8e8", "#0072b2", "#e69f00"])
    cells = figure.subplots(len(OPERATIONS), FRAMES)
    for row, (name, operation) in zip(cells, OPERATIONS.items(), strict=True):
        for axes, marks in zip(row, seen(operation), strict=True):
            axes.pcolormesh(marks, cmap=colours, vmin=0, vmax=2, edgecolors="white", linewidth=0.8)
            axes.set(aspect="equal", xticks=[], yticks=[], frame_on=False)
        row[0].set_ylabel(name)
    for axes, title in zip(cells[0], ("t \u2212 2", "t \u2212 1", "frame t"), strict=True):
        axes.set_title(title, size=10)
    figure.supxlabel("The orange patch attends to itself and the blue ones.", size=9)
    out = Path(__file__).resolve().parents[2] / "docs/kernels/patterns.png"
    figure.savefig(out, dpi=130)


if __name__ == "__main__":
    main()
