"""What several test files share."""

import os
from pathlib import Path

import h5py
import numpy as np
from hypothesis import settings

import simdata

ENVIRONMENT = os.environ | {"PYTHONPATH": str(Path(simdata.__file__).parents[1])}
SCENES = {"frames": 14, "size": 24, "seed": 3, "settings": {"labels": True}}
SMALL = "--clips 10 --frames 6 --size 16 --workers 1"
STORED = Path(__file__).parent / "stored" / "format-1"
seeded = settings(max_examples=100, deadline=None, derandomize=True, database=None)


def contents(folder):
    """Read with plain h5py, and joined across shards."""
    found = {}
    for path in sorted(folder.glob("*.h5")):
        with h5py.File(path) as file:
            names = []
            file.visit(names.append)
            for name in names:
                if isinstance(file[name], h5py.Dataset):
                    found.setdefault((path.name.split("-")[0], name), []).append(file[name][:])
    arrays = {key: np.concatenate(parts) for key, parts in found.items()}
    return arrays | {"labels": "".join(path.read_text() for path in sorted(folder.glob("*.jsonl")))}
