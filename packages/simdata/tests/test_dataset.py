import pickle

import numpy as np
import pytest

from simdata import ClipDataset, InputError


def test_windows(original):
    windows, clip = ClipDataset(original, window=5, stride=4), ClipDataset(original).clip(5)
    assert len(windows) == 16 * 3
    item = windows[5 * 3 + 2]
    assert (item["clip"], item["start"]) == (5, 8)
    np.testing.assert_array_equal(item["frames"], clip.frames[8:13])
    np.testing.assert_array_equal(item["positions"], clip.positions[8:13])
    np.testing.assert_equal(pickle.loads(pickle.dumps(windows))[-1], windows[47])
    assert sum(1 for _ in windows) == 48
    with pytest.raises(InputError, match="longer than the clips' 14"):
        ClipDataset(original, window=15)


def test_a_data_loader_with_workers(original):
    torch = pytest.importorskip("torch")
    windows = ClipDataset(original, window=13)
    expected = np.array([item["frames"] for item in windows])  # opens the files before the fork
    batches = list(torch.utils.data.DataLoader(windows, batch_size=8, num_workers=2))
    np.testing.assert_array_equal(torch.cat([batch["frames"] for batch in batches]), expected)
    assert batches[0]["parameters"]["speed"].shape == (8,)
