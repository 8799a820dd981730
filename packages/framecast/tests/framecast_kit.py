"""Small models and data for framecast's tests."""

import json
import sys
import wave
from pathlib import Path

import av
import numpy as np
from PIL import Image

import framecast
from framecast.cli import main
from framecast.readers import ReadOptions, read_examples

SMALL = {"width": 16, "heads": 1, "head_dim": 16, "ffn_dim": 16, "global_layers": 1, "merges": 0}
QUICK = SMALL | {"patch_size": 32, "batch_size": 4, "steps": 2, "precision": "fp32"}
QUICK |= {"stem_filters": 4}
TEXT, IMAGE, AUDIO = (f"{kind}-classification" for kind in ("text", "image", "audio"))
EXAMPLES = Path(__file__).parents[1] / "examples"


def sentences(count=40):
    moods = [("good", "praise"), ("bad", "blame")]
    return [
        {"text": f"item {n} is {moods[n % 2][0]}", "label": moods[n % 2][1]} for n in range(count)
    ]


def picture(seed, size=(20, 28)):
    """Smooth, so that it survives JPEG, and with no symmetry."""
    coarse = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), np.uint8)
    return Image.fromarray(coarse).resize(size[::-1], Image.Resampling.BICUBIC)


def class_folders(root, each=8, classes=("cat", "dog")):
    for index, name in enumerate(classes):
        (root / name).mkdir(parents=True)
        for number in range(each):
            picture(100 * index + number).save(root / name / f"{number}.png")
    return root


def chirp(rate, low=400, seconds=0.4):
    time = np.arange(int(rate * seconds)) / rate
    return 0.5 * np.sin(2 * np.pi * (low * time + 2000 * time**2)) * np.hanning(len(time))


def write_wav(path, samples, rate):
    samples = samples.reshape(len(samples), -1)
    path.parent.mkdir(parents=True, exist_ok=True)
    with wave.open(str(path), "wb") as file:
        file.setparams((samples.shape[1], 2, rate, 0, "NONE", ""))
        file.writeframes((32767 * samples).astype("<i2").tobytes())
    return path


def moving_square(length=12, size=(32, 48), row=8, colour=(40, 200, 90)):
    """(T, H, W, 3), and its boxes."""
    video, boxes = np.zeros((length, *size, 3), np.uint8), []
    for time, frame in enumerate(video):
        left = time % (size[1] - 12)
        frame[row : row + 8, left : left + 12] = colour
        boxes.append([left, row, 12, 8])
    return video, boxes


def of_every_task(count=12):
    """Rows with the columns of all seven tasks, in whole numbers so that their hashes hold."""
    rows = []
    for n, row in enumerate(sentences(count)):
        video, boxes = moving_square(3, row=n)
        media = {"video": video, "image": video[0], "audio": ((np.arange(400) % (3 + n), 8000))}
        answers = {"boxes": boxes, "labels": ["a", "b"][: 1 + n % 2], "answer": n % 3}
        rows.append(row | media | answers | {"question": f"how {('high', 'far')[n % 2]}?"})
    return rows


def write_video(path, video):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".gif":
        first, *rest = map(Image.fromarray, video)
        first.save(path, save_all=True, append_images=rest, duration=100)
    elif not path.suffix:
        path.mkdir()
        for number, frame in enumerate(video, 1):
            Image.fromarray(frame).save(path / f"{number}.png")
    else:
        with av.open(str(path), "w") as container:
            stream = container.add_stream("libx264", rate=10, options={"crf": "1"})
            stream.height, stream.width = video.shape[1:3]
            for frame in video:
                container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
            container.mux(stream.encode())
    return path


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read(task, data, **options):
    return read_examples(framecast.TASKS[task], data, ReadOptions(**options))


def command(monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", ["framecast", *map(str, arguments)])
    monkeypatch.setattr(sys.stdout, "reconfigure", lambda **_: None, raising=False)
    try:
        main()
    except SystemExit as stop:
        return (stop.code, *capsys.readouterr())
    raise AssertionError("the command did not exit")


def flags(settings):
    return [part for name, value in settings.items() for part in ("--set", f"{name}={value}")]


def scenes(count=12):
    rows = []
    for n in range(count):
        video, boxes = moving_square(4, row=n)
        answers = {"labels": ["a", "b"][: 1 + n % 2], "question": "how high?", "answer": n % 2}
        rows.append({"video": video, "boxes": boxes, **answers})
    return rows
