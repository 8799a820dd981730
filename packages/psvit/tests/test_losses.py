import psvit_kit as kit
import pytest
import torch

from psvit.losses import frame_losses


@pytest.mark.parametrize("loss", ["cross-entropy", "mse", "l1", "ssim", "ms-ssim"])
def test_each_loss_leads_from_the_opposite_picture_to_the_truth(loss):
    truth = torch.tensor(kit.drifting(1, 1, (32, 32))) / 255 * 0.8 + 0.1
    logits = (1 - truth).logit().requires_grad_()
    best, worst = (frame_losses(loss, start, truth).sum() for start in (truth.logit(), logits))
    worst.backward()
    assert best < frame_losses(loss, logits - 0.1 * logits.grad.sign(), truth).sum() < worst
