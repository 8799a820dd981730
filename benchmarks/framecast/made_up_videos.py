"""Labelled clips for tracking, in OTB's layout: photographs that move over real video.

python benchmarks/framecast/made_up_videos.py CIFAR10 VIDEOS OUT

The objects are CIFAR-10's images. The backgrounds are the videos, and scikit-image's photographs.
No background or object is in two splits.
"""

import sys
from pathlib import Path

import numpy as np
import skimage.data
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter

import psvit

SIZE, FRAMES = (320, 240), 60
SPLITS = {
    "train": (40, ["bottle-detection.mp4", "astronaut", "coffee", "rocket", "brick", "grass"]),
    "val": (16, ["car-detection.mp4", "chelsea", "camera", "gravel"]),
    "test": (16, ["stereo_motorcycle", "coins", "immunohistochemistry"]),
}


def wandering(rng, spread, columns, knots=4):
    """(FRAMES, columns), smooth."""
    from scipy.interpolate import CubicSpline

    values = rng.normal(0, spread, (knots, columns))
    return CubicSpline(np.linspace(0, FRAMES, knots), values)(np.arange(FRAMES))


def backgrounds(name, videos, rng):
    if name.endswith(".mp4"):
        footage = psvit.Footage(videos / name)
        start = int(rng.integers(len(footage) - FRAMES))
        frames = [x.transpose(1, 2, 0) for x in footage.frames(range(start, start + FRAMES))]
    else:
        photo = getattr(skimage.data, name)()
        frames = [photo[0] if isinstance(photo, tuple) else photo] * FRAMES
    size = np.array(frames[0].shape[1::-1])
    sides = size * rng.uniform(0.5, 0.8)
    pans = (rng.random(2) + wandering(rng, 0.15 * rng.integers(2), 2)).clip(0, 1) * (size - sides)
    for frame, corner in zip(frames, pans, strict=True):
        area = (*corner, *(corner + sides))
        yield Image.fromarray(frame).convert("RGB").resize(SIZE, Image.Resampling.BICUBIC, area)


def mover(photo, rng):
    """A body with swinging limbs, which turns, grows and passes through shade; and its place."""
    sides = rng.uniform(16, 60) * np.exp(rng.normal(0, 0.3, 2) + wandering(rng, 0.15, 1))
    centres = (0.5 + wandering(rng, 0.2, 2)).clip(0.1, 0.9) * SIZE
    turns, light = wandering(rng, 12, 1)[:, 0], np.exp(wandering(rng, 0.25, 1))[:, 0]
    body, limbs = rng.uniform(6, 18, 2), rng.uniform(0, 2 * np.pi, 4) + wandering(rng, 0.3, 4, 12)
    for time in range(FRAMES):
        sprite = ImageEnhance.Brightness(photo.resize((64, 64))).enhance(light[time])
        pen = ImageDraw.Draw(alpha := Image.new("L", (64, 64)))
        pen.ellipse([*body, *(64 - body)], 255)
        for angle in limbs[time]:
            pen.line([32, 32, 32 + 28 * np.cos(angle), 32 + 28 * np.sin(angle)], 255, 12)
        sprite.putalpha(alpha.filter(ImageFilter.GaussianBlur(1)))
        sprite = sprite.rotate(turns[time], Image.Resampling.BILINEAR)
        sprite = sprite.resize(tuple((1.3 * sides[time]).round().astype(int)))
        yield sprite, (centres[time] - np.array(sprite.size) / 2).round().astype(int)


def write_clip(folder, frames, photos, rng):
    """The second photograph is tracked. The first passes behind it, and the third in front."""
    (folder / "img").mkdir(parents=True, exist_ok=True)
    movers, lines = [mover(Image.open(path).convert("RGB"), rng) for path in photos], []
    for time, frame in enumerate(frames):
        for number, (sprite, (x, y)) in enumerate(map(next, movers)):
            frame.paste(sprite, (x, y), sprite)
            if number == 1:
                left, top, right, bottom = sprite.getchannel("A").point(lambda a: a > 127).getbbox()
                lines.append(f"{x + left},{y + top},{right - left},{bottom - top}\n")
        grainy = np.asarray(frame) + rng.normal(0, 3, (*SIZE[::-1], 1))
        Image.fromarray(grainy.clip(0, 255).astype(np.uint8)).save(folder / f"img/{time:04}.jpg")
    (folder / "groundtruth_rect.txt").write_text("".join(lines))


def main(cifar, videos, out):
    rng = np.random.default_rng(0)
    photos = iter(rng.permutation(sorted(cifar.rglob("*.jpg"))))
    for split, (count, names) in SPLITS.items():
        for number in range(count):
            frames = backgrounds(names[number % len(names)], videos, rng)
            write_clip(out / split / str(number), frames, [next(photos) for _ in range(3)], rng)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
