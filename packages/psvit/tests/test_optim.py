import torch

from psvit import Recipe
from psvit.optim import Optimiser


def test_muon_follows_torchs_own():
    ours = torch.nn.Sequential(torch.nn.Linear(24, 16, bias=False), torch.nn.LayerNorm(16))
    start = ours[0].weight.detach().clone()
    theirs = torch.nn.Parameter(start.clone())
    options = {"weight_decay": 0.05, "momentum": 0.9, "adjust_lr_fn": "match_rms_adamw"}
    optimiser, reference = (
        Optimiser(ours, Recipe(steps=1)),
        torch.optim.Muon([theirs], 0.01, **options),
    )
    for _ in range(3):
        ours[0].weight.grad = torch.randn(16, 24)
        theirs.grad = ours[0].weight.grad.clone()
        optimiser.step(0.01)
        reference.step()
    assert (ours[0].weight - theirs).norm() < 0.03 * (theirs - start).norm()
