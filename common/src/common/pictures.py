"""Pictures of (H, W, 3) bytes as PNG, GIF and MP4. A video's are taken one at a time."""

import io
from collections.abc import Iterable
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray
from PIL import Image

Picture = NDArray[np.uint8]


def png(picture: Picture) -> bytes:
    Image.fromarray(picture).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def encode_gif(pictures: Iterable[Picture], sample: Iterable[Picture], fps: float) -> bytes:
    """All share the palette of the `sample`: a palette for each would flicker."""
    palette = Image.fromarray(np.vstack(list(sample))).quantize(255, Image.Quantize.MAXCOVERAGE)
    images = (
        Image.fromarray(picture).quantize(palette=palette, dither=Image.Dither.NONE)
        for picture in pictures
    )
    file, delay = io.BytesIO(), max(20, 10 * round(100 / fps))
    next(images).save(
        file, "GIF", save_all=True, append_images=images, duration=delay, loop=0, optimize=False
    )
    return file.getvalue()


def encode_mp4(pictures: Iterable[Picture], fps: float) -> bytes:
    import av

    file, rate = io.BytesIO(), Fraction(fps).limit_denominator(1001)
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=rate, options={"crf": "16"})
        stream.pix_fmt = "yuv420p"
        for number, pixels in enumerate(pictures):
            even = np.pad(pixels, [(0, len(pixels) % 2), (0, pixels.shape[1] % 2), (0, 0)], "edge")
            if number == 0:
                stream.height, stream.width = even.shape[:2]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(even, format="rgb24")))
        container.mux(stream.encode())
    return file.getvalue()
