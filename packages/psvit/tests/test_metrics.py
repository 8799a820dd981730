import numpy as np
import pytest
import pytorch_msssim
import torch
from scipy import linalg, ndimage
from skimage import metrics

from psvit.data.clips import Tracks
from psvit.metrics import ClipScorer, frechet_distance, ms_ssim, openstl_ssim, psnr, ssim


@pytest.fixture
def pair():
    rng = np.random.default_rng(0)
    x = ndimage.gaussian_filter(rng.random((2, 3, 64, 80)), (0, 0, 1, 1))
    return [
        torch.tensor(a, dtype=torch.float32)
        for a in (x, (x + rng.normal(0, 0.05, x.shape)).clip(0, 1))
    ]


def test_ssim_and_psnr_match_scikit_image_even_under_autocast(pair):
    with torch.autocast("cpu"):
        ours = [score(*pair)[0] for score in (ssim, openstl_ssim, psnr)]
    x, y = (frames[0].double().numpy() for frames in pair)
    gaussian = {"gaussian_weights": True, "sigma": 1.5, "use_sample_covariance": False}
    theirs = [
        metrics.structural_similarity(x, y, channel_axis=0, data_range=1, **gaussian),
        metrics.structural_similarity(x, y, channel_axis=0, data_range=2),
        metrics.peak_signal_noise_ratio(x, y, data_range=1),
    ]
    np.testing.assert_allclose(ours, theirs, atol=2e-5)
    assert 0.3 < ours[0] < ours[1] < 0.95
    assert psnr(pair[0], pair[0])[0] == 100


def test_ms_ssim_matches_pytorch_msssim(pair):
    theirs = pytorch_msssim.ms_ssim(*pair, data_range=1, win_size=3, size_average=False)
    torch.testing.assert_close(ms_ssim(*pair), theirs, atol=1e-4, rtol=0)


def test_the_frechet_distance_matches_the_usual_formula():
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(50, 6)), rng.normal(1, 2, (40, 6))
    ca, cb = np.cov(a.T), np.cov(b.T)
    usual = np.square(a.mean(0) - b.mean(0)).sum() + np.trace(ca + cb - 2 * linalg.sqrtm(ca @ cb))
    assert frechet_distance(a, b) == pytest.approx(usual.real)
    assert frechet_distance(a[:3], a[:3]) < 1e-9


def scene(centres, radius=4.0):
    """Frames of 64x64, supersampled, and their tracks. NaN hides a ball."""
    centres, fine = np.array(centres, float), (np.arange(256) + 0.5) / 4
    dx, dy = (fine - centres[..., axis, None] for axis in (0, 1))
    discs = (dx[:, :, None] ** 2 + dy[..., None] ** 2 < radius**2).any(axis=1)
    frames = 0.2 + 0.8 * discs.reshape(-1, 1, 64, 4, 64, 4).mean(axis=(3, 5))
    boxes = np.concatenate([centres - radius, np.full_like(centres, 2 * radius)], axis=2)
    return frames.astype(np.float32), Tracks(centres, boxes, np.ones(centres.shape[:2]))


TRUTH = np.array([[[10 + 2 * t, 12], [50, 50 - 2 * t]] for t in range(6)], float)


def test_divergence_is_a_running_mean_at_the_scale_of_128_whatever_the_order():
    scorer = ClipScorer(*scene(TRUTH), context=2)
    astray = TRUTH[2:, ::-1] + np.array([0, 3, 6, 3])[:, None, None] * [0.6, 0.8]
    found = scorer.of_frames(scene(astray)[0])
    np.testing.assert_allclose(found.running, [0, 3, 6, 6], atol=0.15)
    baselines = scorer.baselines()
    np.testing.assert_allclose(baselines["copy_last"].running, [4, 6, 8, 10])
    np.testing.assert_allclose(baselines["constant_velocity"].running, 0)
    assert baselines["tracker_floor"].running.max() < 0.1


def test_a_lost_object_costs_half_the_frame_and_stays_counted():
    frames, tracks = scene(TRUTH)
    flickering = TRUTH[2:].copy()
    flickering[1, 0] = np.nan
    found = ClipScorer(frames, tracks, 2).of_frames(scene(flickering)[0])
    np.testing.assert_allclose(found.running, [0, 16, 32 / 3, 8], atol=0.1)
    assert (found.lost.tolist(), found.objects) == ([0, 1, 1, 1], 2)
    faded = ClipScorer(frames, tracks, 2).of_frames(0.2 + 0.4 * (frames[2:] - 0.2))
    assert (faded.lost[0], faded.running[-1]) == (2, 64)


def test_balls_that_touch_are_told_apart_and_late_arrivals_are_left_out():
    touching = np.array([[[10 + 3 * t, 30], [16.4 + 3 * t, 34.8], [50, 8]] for t in range(8)])
    touching[:4, 2] = np.nan
    floor = ClipScorer(*scene(touching), 2).baselines()["tracker_floor"]
    assert floor.running.max() < 0.5
    assert (floor.lost[-1], floor.objects) == (0, 2)
