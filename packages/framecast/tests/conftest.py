import pytest
from framecast_kit import (
    AUDIO,
    IMAGE,
    QUICK,
    TEXT,
    chirp,
    sentences,
    write_jsonl,
    write_wav,
)
from PIL import Image

import framecast


@pytest.fixture(scope="session")
def joint(tmp_path_factory):
    """One model that has learnt three easy tasks."""
    root = tmp_path_factory.mktemp("joint")
    rows = [row | {"text": f"<b>{row['text']}"} for row in sentences(60)]
    for n in range(40):
        write_wav(
            root / "sounds" / ("low", "high")[n % 2] / f"{n}.wav",
            chirp(8000, 200 + n + 1500 * (n % 2)),
            8000,
        )
        (root / "pictures" / ("dark", "light")[n % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("L", (9, 9), n + 200 * (n % 2)).save(
            root / "pictures" / ("dark", "light")[n % 2] / f"{n}.png"
        )
    data = {
        TEXT: write_jsonl(root / "texts.jsonl", rows),
        IMAGE: root / "pictures",
        AUDIO: root / "sounds",
    }
    settings = QUICK | {"width": 32, "ffn_dim": 64, "steps": 300, "words": 2, "learning_rate": 0.02}
    framecast.train(list(data), list(data.values()), root / "run", **settings)
    return root, data
