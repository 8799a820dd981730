"""Scenes in the plane."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from simdata.clip import Clip, Film
from simdata.rendering.painting import Body, Prop, ground_truth, levels, paint
from simdata.rendering.shapes import Camera


@dataclass(frozen=True, eq=False)
class Scene:
    """Props and bodies on black, each over those before it. The view is a square, with y up."""

    items: Sequence[Prop | Body]
    side: float
    centre: tuple[float, float] = (0.0, 0.0)
    lighten: bool = False

    def render(self, film: Film) -> Clip:
        half = self.side / 2
        camera = Camera(self.centre[0] - half, self.centre[1] + half, film.size / self.side)
        # What stands still is painted once, until the first thing that moves.
        frames = np.zeros((1, film.channels, film.size, film.size), np.uint8)
        bodies = []
        for item in self.items:
            shape = item.shape.in_pixels(camera)
            x, y = shape.window()
            alpha = shape.coverage(x, y)
            if len(alpha) > len(frames):
                frames = frames.repeat(film.frames, axis=0)
            alpha = np.broadcast_to(alpha, (len(frames), *alpha.shape[1:]))
            paint(frames, x, y, alpha, levels(item.colour, film.channels), lighten=self.lighten)
            if isinstance(item, Body):
                bodies.append(_in_pixels(item, camera, film.frame_interval))
        if len(frames) < film.frames:
            frames = frames.repeat(film.frames, axis=0)
        depths = np.broadcast_to(-np.arange(len(bodies)), (film.frames, len(bodies)))
        return ground_truth(frames, film, bodies, depths)


def _in_pixels(body: Body, camera: Camera, interval: float) -> Body:
    velocity = None if body.velocity is None else camera.vectors(body.velocity) * interval
    return replace(body, shape=body.shape.in_pixels(camera), velocity=velocity)
