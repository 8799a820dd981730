"""One video, for other programs to read frames from."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from psvit._common.errors import InputError
from psvit._common.files import is_clutter
from psvit.data import images, videos
from psvit.data.clips import reading
from psvit.data.tracks import Array


class Footage:
    """A video file, a GIF or a folder of frames, upright and at an even rate."""

    def __init__(self, path: str | Path) -> None:
        self.path, self._video = Path(path), None
        if not self.path.exists():
            raise InputError(f"{path}: there is no such file or folder.")
        if self.path.is_dir():
            with reading(path):
                names = [name for name in self.path.iterdir() if not is_clutter(name.name)]
            if not (frames := images.frames_among(names)):
                raise InputError(f"{path} holds no frames.")
            self._clip = images.frame_folder(frames)
        else:
            self._video = videos.open_video(self.path)
            self._clip = self._video.clip(self._video.fps)
        self.size: tuple[int, int] = self._clip.shape[1:]  # height, width
        self.fps: float | None = self._clip.fps

    def __len__(self) -> int:
        return self._clip.length

    def frames(self, indices: Sequence[int]) -> Iterator[Array]:
        """Each as (3, H, W) uint8. `indices` may repeat, and must not go back."""
        wanted = np.asarray(indices, int)
        if not len(wanted):
            return
        if wanted[0] < 0 or wanted[-1] >= len(self) or (np.diff(wanted) < 0).any():
            raise InputError(f"{self.path}: give frames from 0 to {len(self) - 1}, in order.")
        if self._video is not None:
            blocks = self._video.sampled(self._video.fps, wanted)
        else:
            blocks = (block for i in wanted.tolist() for block in self._clip.blocks(i, i + 1))
        for block in blocks:
            frame = block[0] if block.dtype == np.uint8 else (255 * block[0]).round()
            yield np.broadcast_to(frame.astype(np.uint8), (3, *frame.shape[1:]))
