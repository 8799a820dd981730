"""How framecast's time grows when one input is ten times as large.

OMP_NUM_THREADS=1 python benchmarks/framecast/growth.py [WORD ...]
"""

import json
import sys
import wave
from functools import partial
from pathlib import Path

import av
import numpy as np
from PIL import Image

import framecast
from framecast.dataset import load_data
from framecast.readers import ReadOptions

sys.path.append(str(Path(__file__).parents[1]))
import sweeping

TEXT, IMAGE, AUDIO = (f"{kind}-classification" for kind in ("text", "image", "audio"))
SMALL = {"width": 16, "heads": 1, "global_layers": 1, "patch_size": 32, "merges": 0}
SMALL |= {"batch_size": 2, "steps": 1, "precision": "fp32"}
CODECS = {"avi": "mpeg4", "mp4": "libx264", "gif": "gif"}
RNG = np.random.default_rng(0)


def preparing(task, data):
    """All that `train` does before its first step: read, split, check and hash."""
    return lambda: load_data(framecast.TASKS[task], data, ReadOptions(), 0).full_digest()


def sentence(words):
    """Of words as unevenly common as a language's."""
    return " ".join(f"w{n}" for n in RNG.zipf(1.3, words) % 1000)


def texts(folder, rows=100, words=12, labels=2):
    records = ({"text": sentence(words), "label": n % labels} for n in range(rows))
    (folder / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in records))
    return folder / "a.jsonl"


def phrases(rows):
    """As SST-2 lists them."""
    wholes = [sentence(20).split() for _ in range(rows // 5)]
    return [{"text": " ".join(w[3 * n :]), "label": n % 2} for w in wholes for n in range(5)]


def pictures(folder, files=20, pixels=32**2):
    for number in range(files):
        (folder / str(number % 2)).mkdir(exist_ok=True)
        values = RNG.integers(0, 255, (round(pixels**0.5),) * 2, np.uint8)
        Image.fromarray(values).save(folder / f"{number % 2}/{number}.png")
    return folder


def recordings(folder, files=20, seconds=1):
    for number in range(files):
        with wave.open(str(folder / f"{number % 2}_{number % 5}_{number}.wav"), "wb") as file:
            file.setparams((1, 2, 8000, 0, "NONE", ""))
            file.writeframes(RNG.bytes(16000 * seconds))
    return folder


def video(kind, path, frames):
    strip = RNG.integers(0, 255, (64, 64 + frames), np.uint8)
    film = np.stack([strip[:, time : time + 64] for time in range(frames)])
    if kind == "array":
        return film / 255
    if kind == "PNG":
        path.mkdir()
        for time, frame in enumerate(film):
            Image.fromarray(frame).save(path / f"{time}.png")
        return path
    with av.open(str(path := path.with_suffix(f".{kind}")), "w") as container:
        stream = container.add_stream(CODECS[kind], rate=25)
        stream.height = stream.width = 64
        stream.pix_fmt = "gray" if kind == "gif" else "yuv420p"
        for frame in film:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="gray")))
        container.mux(stream.encode())
    return path


def tracks(kind, folder, frames=20, files=1):
    boxes = [[8, 8, 16, 16]] * frames
    return [{"video": video(kind, folder / str(n), frames), "boxes": boxes} for n in range(files)]


def questions(folder, rows=100, words=8):
    films = [row["video"] for row in tracks("mp4", folder, files=10)]
    asked = ({"question": sentence(words), "answer": n % 3} for n in range(rows))
    return preparing("video-qa", [row | {"video": films[n % 10]} for n, row in enumerate(asked)])


def evaluating(folder, rows):
    framecast.train(TEXT, texts(folder), folder / "run", **SMALL)
    return partial(framecast.evaluate, folder / "run", texts(folder, rows))


def colouring(kind, folder, frames):
    framecast.train(
        "colorization", tracks(kind, folder, files=5), folder / "run", **SMALL, frames=5
    )
    return partial(framecast.predict, folder / "run", video(kind, folder / "long", frames))


SWEEPS = {
    "Text: rows": (1000, lambda f, n: preparing(TEXT, texts(f, n))),
    "Text: words": (200, lambda f, n: preparing(TEXT, texts(f, words=n))),
    "Text: labels": (100, lambda f, n: preparing(TEXT, texts(f, 3000, 3, n))),
    "Text: phrases": (2000, lambda f, n: preparing(TEXT, phrases(n))),
    "Pictures: files": (200, lambda f, n: preparing(IMAGE, pictures(f, n))),
    "Pictures: pixels": (500**2, lambda f, n: preparing(IMAGE, pictures(f, pixels=n))),
    "Recordings: files": (100, lambda f, n: preparing(AUDIO, recordings(f, n))),
    "Recordings: seconds": (10, lambda f, n: preparing(AUDIO, recordings(f, seconds=n))),
    "Questions: rows": (500, questions),
    "Questions: words": (100, lambda f, n: questions(f, words=n)),
    "Tracking: videos": (20, lambda f, n: preparing("tracking", tracks("mp4", f, files=n))),
    **{
        f"Tracking: frames, {kind}": (
            120,
            lambda f, n, k=kind: preparing("tracking", tracks(k, f, n, files=5)),
        )
        for kind in (*CODECS, "PNG", "array")
    },
    "`evaluate`: rows": (200, evaluating),
    **{f"`predict`: frames, {k}": (100, partial(colouring, k)) for k in ("avi", "gif", "array")},
}

if __name__ == "__main__":
    sweeping.main(SWEEPS, __doc__)
