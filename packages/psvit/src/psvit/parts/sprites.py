"""Frames as sprites that move over a still background: from pixels to paths, and back."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from psvit._common.errors import note
from psvit.config import PSViTConfig
from psvit.parts import tracking
from psvit.parts.inputs import Conditions
from psvit.parts.motion import Course

# As shares of the objects' contrast. What is fainter, such as a string or a shadow, is no object.
_FLOORS = (0.1, 0.2, 0.35)
_MEDIAN_FRAMES, _TRIAL_FRAMES = 9, 256
_CELLS, _PATTERNS, _RIDGE = 16, 48, 0.3  # of what follows the objects about
_FLOOR_GAIN, _PATTERN_GAIN = 0.9, 0.8  # the most of the error that either may leave, to be taken
# Errors at what is drawn and away from it, as shares of the contrast.
_WRONG_NEAR, _WRONG_ELSEWHERE = 0.5, 0.12
_PART_VALUES = 2**18  # the work is fastest on what fits in a CPU's cache


class Scene(NamedTuple):
    """What was found in (B, T, C, H, W). A clip with fewer than K objects has empty sprites."""

    background: Tensor  # (B, C, H, W)
    sprites: Tensor  # (B, K, C + 1, H, W): colours times opacity, then opacity
    centres: Tensor  # (B, K, 2): where in its image each sprite is
    # (B, T, K, 5): y and x, the spreads along them, and the root of the area, all in pixels.
    paths: Tensor


class Sprites(nn.Module):
    """Has no weights. `fit` finds its buffers from a sample of clips."""

    bounds: Tensor  # between which a clip's background lies
    contrast: Tensor
    floor: Tensor
    codes: Tensor  # with `patterns`, a low-rank map from where objects are to what else is drawn
    patterns: Tensor

    def __init__(self, config: PSViTConfig) -> None:
        super().__init__()
        self.count, self._context, self._has_warned = config.sprites, config.context, False
        frame = config.channels, *config.size
        self.register_buffer("bounds", torch.zeros(2, *frame))
        self.register_buffer("contrast", torch.tensor(1.0))
        self.register_buffer("floor", torch.tensor(_FLOORS[0]))
        self.register_buffer("codes", torch.zeros(_CELLS**2, _PATTERNS))
        self.register_buffer("patterns", torch.zeros(_PATTERNS, *frame))

    def fit(self, clips: Tensor) -> Scene:
        # Other clips show what lies behind an object that is too slow to uncover it.
        self.bounds[:] = _median(clips).quantile(clips.new_tensor([0.25, 0.75]), dim=0)
        peaks = (clips - self._background(clips)[:, None]).abs_().flatten(1).amax(dim=1)
        self.contrast.fill_(peaks.quantile(0.75).clamp(min=1 / 255))
        self.patterns.zero_()
        few, errors = clips[:: max(1, clips.shape[:2].numel() // _TRIAL_FRAMES)], {}
        for floor in _FLOORS:
            self.floor.fill_(floor)
            errors[floor] = float(self.unexplained(few, self.find(few)).mean())
        # The lower the floor, the more of a soft edge tells the place.
        least = min(errors.values())
        self.floor.fill_(next(x for x in _FLOORS if _FLOOR_GAIN * errors[x] <= least))
        self._fit_patterns(clips, scene := self.find(clips))
        return scene

    @torch.no_grad()
    def find(self, clips: Tensor) -> Scene:
        size = max(1, _PART_VALUES // (self.count * clips.shape[3:].numel()))
        with torch.autocast(clips.device.type, enabled=False):
            parts = map(self._found, clips.float().split(size))
            return Scene(*map(torch.cat, zip(*parts, strict=True)))

    def draw(self, scene: Scene, places: Tensor) -> Tensor:
        """The frames (B, T, C, H, W) with the sprites at (B, T, K, 2)."""
        size = max(1, _PART_VALUES // (places.shape[1] * self.bounds[0].numel()))
        parts = zip(_parts(scene, size), places.float().split(size), strict=True)
        with torch.autocast(places.device.type, enabled=False):
            return torch.cat([self._drawn(*part) for part in parts])

    def rollout(
        self,
        given: Tensor,
        steps: int,
        told: Conditions,
        move: Callable[[Course, Conditions], Tensor],
        feedback: Callable[[Tensor], Tensor] | None,
    ) -> Tensor:
        """The sprites are found once, and again only after `feedback` has changed a frame."""
        predicted = given[:, :0]
        while (left := steps - predicted.shape[1]) > 0:
            first = max(0, given.shape[1] - self._context)
            given, told = given[:, first:], told.during(first)
            self._check(given, scene := self.find(given))
            last = torch.full((len(given), 1), given.shape[1] - 1, device=given.device)
            new = self.draw(scene, move(Course(scene.paths, last, left), told)).to(given)
            for step in range(left - 1):
                if feedback and not (fed := feedback(new[:, step].clone())).equal(new[:, step]):
                    given = torch.cat([given, new[:, :step], fed[:, None]], dim=1)
                    new = new[:, : step + 1]
                    break
            predicted = torch.cat([predicted, new], dim=1)
        return predicted

    def unexplained(self, clips: Tensor, scene: Scene) -> Tensor:
        """(B,): the squared error of the clips drawn again, over that of their backgrounds."""
        drawn, background = (
            (clips - guess).square_().sum(dim=(2, 3, 4)).mean(dim=1)
            for guess in (self.draw(scene, scene.paths[..., :2]), scene.background[:, None])
        )
        return drawn / background.clamp(min=self.contrast**2)

    def misdrawn(self, clips: Tensor, scene: Scene) -> Tensor:
        """(B,): whether any frame, drawn again, is wrong over a whole patch of 2x2 pixels.

        This sees a small or faint object that was missed, which a sum of errors would not.
        """
        drawn = self.draw(scene, scene.paths[..., :2])
        errors, shown = ((x - drawn).abs_().amax(dim=2) for x in (clips, scene.background[:, None]))
        is_near = functional.max_pool2d((shown > self.contrast / 16).float(), 5, 1, 2) > 0
        excess = errors - self.contrast * torch.where(is_near, _WRONG_NEAR, _WRONG_ELSEWHERE)
        return (functional.max_pool2d(-excess, 2, 1) < 0).flatten(1).any(dim=1)

    def _check(self, clips: Tensor, scene: Scene) -> None:
        last = clips[:, -1:], scene._replace(paths=scene.paths[:, -1:])
        if not self._has_warned and self.misdrawn(*last).any():
            self._has_warned = True
            note(
                "In some clips an object is missed or is drawn wrongly, so those will be predicted "
                "badly. If many are, train with --preset tiny."
            )

    def _background(self, clips: Tensor) -> Tensor:
        """A clip's own where it is steady, and elsewhere within the bounds of other clips."""
        usual, change = _median(clips), (clips.amax(dim=1) - clips.amin(dim=1)).amax(1, True)
        bounded = usual.clamp(*self.bounds.to(usual))
        is_object = (usual - bounded).abs().amax(dim=1, keepdim=True) > self.contrast / 4
        is_covered = functional.max_pool2d(is_object.float(), 3, 1, 1) > 0
        return bounded.where(is_covered | (change > self.contrast / 16), usual)

    def _found(self, clips: Tensor) -> Scene:
        background, rows = self._background(clips), torch.arange(len(clips), device=clips.device)
        strength = (clips - background[:, None]).abs_().amax(dim=2).div_(self.contrast)
        foreground = (strength - self.floor).div_(1 - self.floor).clamp_(0, 1)
        keys, masks = tracking.cut_out(foreground, self.count)
        templates = masks * foreground[rows, keys, None]
        centres = tracking.centroids(templates)
        places = centres[:, None] + tracking.follow(foreground, keys, templates)
        opacity = masks * strength[rows, keys, None]
        opacity = opacity / opacity.amax(dim=(2, 3), keepdim=True).clamp(min=1e-6)
        colours = clips[rows, keys, None] - (1 - opacity[:, :, None]) * background[:, None]
        sprites = torch.cat([colours * masks[:, :, None], opacity[:, :, None]], dim=2)
        sizes = _sizes(opacity)[:, None].expand(-1, clips.shape[1], -1, -1)
        paths = torch.cat([places * (sizes[..., 2:] > 0), sizes], dim=3)
        return Scene(background, sprites, centres, paths)

    def _drawn(self, scene: Scene, places: Tensor) -> Tensor:
        codes = self._nearness(scene, places) @ self.codes.float()
        frames = scene.background[:, None] + torch.tensordot(codes, self.patterns.float(), 1)
        for index, sprite in enumerate(scene.sprites.unbind(1)):
            if not sprite.any():
                break
            shifts = places[:, :, index, None] - scene.centres[:, None, index, None]
            layer = tracking.shifted(sprite[:, None], shifts, cubic=True).clamp(0, 1)
            frames = frames * (1 - layer[:, :, -1:]) + layer[:, :, :-1]
        return frames.clamp(0, 1)  # type: ignore[no-any-return]

    def _fit_patterns(self, clips: Tensor, scene: Scene) -> None:
        """A pendulum's string, or a shadow, by ridge regression on where the objects are.

        It is kept only if it holds for other clips. Or it would be a record of these ones.
        """
        places = scene.paths[..., :2]
        near, left = self._nearness(scene, places), (clips - self.draw(scene, places)).flatten(2)

        def regression(rows: slice) -> Tensor:
            x, y = near[rows].flatten(0, 1), left[rows].flatten(0, 1)
            ridge = _RIDGE * torch.eye(_CELLS**2, device=x.device)
            return torch.linalg.solve(x.T @ x + ridge, x.T @ y)  # type: ignore[no-any-return]

        most = 3 * len(clips) // 4
        missed = left[most:] - near[most:] @ regression(slice(most))
        if missed.square().sum() < _PATTERN_GAIN * left[most:].square().sum():
            weights = regression(slice(None))
            directions = torch.linalg.eigh((weights @ weights.T).cpu().double())[1]
            self.codes[:] = directions[:, -_PATTERNS:]
            self.patterns[:] = (self.codes.T @ weights).view_as(self.patterns)

    def _nearness(self, scene: Scene, places: Tensor) -> Tensor:
        """(B, T, cells): how near the objects are to each point of a coarse grid."""
        cells = places * _CELLS / places.new_tensor(self.bounds.shape[2:]) - 0.5
        gaps = cells[..., None] - torch.arange(_CELLS).to(cells)
        # A bell that ends, since denormal numbers are slow, and break the regression.
        rows, columns = (gaps.square().clamp(max=10).neg().exp() - 1e-4).clamp(min=0).unbind(3)
        return ((rows * (scene.paths[:, :1, :, 4:] > 0)).mT @ columns).flatten(2)


def _parts(scene: Scene, size: int) -> Iterator[Scene]:
    return map(Scene, *(values.split(size) for values in scene))


def _median(clips: Tensor) -> Tensor:
    return clips[:, :: -(-clips.shape[1] // _MEDIAN_FRAMES)].median(dim=1).values


def _sizes(opacity: Tensor) -> Tensor:
    areas, spreads = opacity.sum(dim=(2, 3)), []
    for axis, centre in zip((3, 2), tracking.centroids(opacity).unbind(2), strict=True):
        profile = opacity.sum(dim=axis)
        offsets = torch.arange(profile.shape[2]).to(profile) - centre[..., None]
        spreads.append((profile * offsets.square()).sum(dim=2) / areas.clamp(min=1e-6))
    return torch.stack([*spreads, areas], dim=2).sqrt()
