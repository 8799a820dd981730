import gzip
import os
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pytest
import simdata_oracles as oracles

from simdata import SYSTEMS, Body, Disc, InputError, Line, Prop, Scene, Simulator
from simdata.clip import Film
from simdata.idx import read_idx, write_idx
from simdata.rendering import room
from simdata.rendering.painting import PALETTE

WITH_BODIES = ["pendulum", "moon", "roller", "balls2d", "balls3d", "moving-mnist", "fluid"]


@pytest.mark.parametrize("size", [32, 45, 128])
def test_a_lone_balls_centroid_is_its_stored_position(size):
    assert oracles.centroid_error(size, 8) < 0.05


def test_so_is_a_squares_and_a_triangles():
    assert oracles.centroid_error(64, 12, colour=True, settings={"shapes": True}) < 0.05


@pytest.mark.parametrize("name", SYSTEMS)
def test_every_system_comes_in_grey_and_colour_at_any_size(name, settings_for):
    options = {"frames": 3, "settings": settings_for(name)}
    grey = Simulator(name, size=37, **options).clip()
    colour = Simulator(name, size=(37, 60), colour=True, **options).clip()
    assert (grey.frames.shape, colour.frames.shape) == ((3, 1, 37, 37), (3, 3, 37, 60))
    assert grey.frames.dtype == np.uint8
    assert np.ptp(grey.frames) > 80
    assert np.ptp(colour.frames, axis=1).max() > 50
    np.testing.assert_allclose(colour.positions, grey.positions + np.array([11, 0]), atol=1e-4)
    assert not colour.frames[..., :11].any()


@pytest.mark.parametrize("name", WITH_BODIES)
def test_velocities_are_the_rate_of_the_positions(name, settings_for):
    interval = SYSTEMS[name]().frame_interval / 10
    settings = settings_for(name) | {"frame_interval": interval}
    clip = Simulator(name, frames=20, size=64, settings=settings).clip(1)
    calm = ~(clip.collisions[1:-1] | clip.collisions[2:]) & np.isfinite(clip.radii[1:-1])
    rate = ((clip.positions[2:] - clip.positions[:-2]) / 2)[calm]
    np.testing.assert_allclose(clip.velocities[1:-1][calm], rate, atol=0.03 * np.abs(rate).max())


@pytest.mark.parametrize(("name", "settings"), [("balls2d", {"shapes": True}), ("balls3d", {})])
def test_boxes_and_radii_fit_what_is_drawn(name, settings):
    simulator = Simulator(name, frames=12, size=160, ranges={"count": 1}, settings=settings)
    for index in range(5):
        clip = simulator.clip(index)
        for frame, box, radius in zip(clip.frames, clip.boxes[:, 0], clip.radii[:, 0], strict=True):
            rows, columns = np.nonzero(frame[0] > 95)
            drawn = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
            np.testing.assert_allclose(drawn, [*box[:2], *(box[:2] + box[2:])], atol=1.5)
            if name == "balls3d":
                assert len(rows) == pytest.approx(np.pi * radius**2, rel=0.06)


def test_the_visible_share_of_a_ball_is_the_share_of_its_colour():
    simulator = Simulator("balls3d", colour=True, frames=60, ranges={"count": 2})
    clip = min((simulator.clip(index) for index in range(4)), key=lambda clip: clip.visible.min())
    time, k = np.unravel_index(np.abs(clip.visible - 0.5).argmin(), clip.visible.shape)
    assert 0.3 < clip.visible[time, k] < 0.7
    hues = np.array([list(PALETTE.values())[code] for code in clip.attributes["colour"]])
    pixels = clip.frames[time].reshape(3, -1).T.astype(float)
    pixels = pixels[pixels.max(axis=1) > 95]
    owner = (pixels @ (hues.T / np.linalg.norm(hues, axis=1))).argmax(axis=1)
    share = (owner == k).sum() / (np.pi * clip.radii[time, k] ** 2)
    assert share == pytest.approx(clip.visible[time, k], abs=0.06)


def test_a_body_that_leaves_the_frame_is_cut_off_and_does_not_wrap():
    path = np.array([[0, 0], [1, 0], [2, 0], [0, -1]])
    clip = Scene([Body(Disc(path, 0.25), path)], side=2).render(Film(4, 40, 1, 1.0))
    np.testing.assert_allclose(clip.visible[:, 0], [1, 0.5, 0, 0.5], atol=1e-3)
    areas = clip.frames.sum(axis=(1, 2, 3)) / 255
    np.testing.assert_allclose(areas, np.pi * 25 * clip.visible[:, 0], rtol=0.01)


@pytest.mark.parametrize("width", [0.4, 1.6, 5])
def test_a_line_has_the_same_ink_at_every_angle(width):
    angles = np.linspace(0, 2 * np.pi, 49)
    ends = 25 * np.stack([np.cos(angles), np.sin(angles)], axis=1)
    frames = Scene([Prop(Line(-ends, ends, width), 1)], side=64).render(Film(49, 64, 1, 1)).frames
    area = 50 * width + np.pi * width**2 / 4
    np.testing.assert_allclose(
        frames.sum(axis=(1, 2, 3)) / 255, area, rtol=0.18 if width < 1 else 0.06
    )


def test_the_rod_is_drawn_to_scale():
    clip = Simulator("pendulum", frames=1, ranges={"angle": 0, "length": 0.9}).clip()
    np.testing.assert_allclose(clip.positions[0, 0], [64, 64 + 0.9 * 128 / 2.4], atol=1e-4)
    assert clip.frames[0, 0, 64:112, 64].min() > 75


def test_digits_move_as_published_and_are_centred_on_their_ink(digits):
    clip = Simulator("moving-mnist", ranges={"count": 1}, settings={"digits": digits}).clip()
    assert clip.frames.shape == (100, 1, 64, 64)
    np.testing.assert_allclose(np.linalg.norm(clip.velocities, axis=2), 3.6, rtol=1e-5)
    light, centres = clip.frames[:, 0].astype(float), np.arange(64) + 0.5
    centroid = light.sum(axis=1) @ centres / light.sum(axis=(1, 2))
    np.testing.assert_allclose(centroid, clip.positions[:, 0, 0], atol=0.05)


def test_whole_pixel_digits_are_the_files_own(digits):
    settings = {"digits": digits, "whole_pixels": True}
    clip = Simulator("moving-mnist", frames=9, ranges={"count": 1}, settings=settings).clip()
    image = read_idx(digits, 3)[clip.attributes["image"][0]]
    for frame in clip.frames:
        np.testing.assert_array_equal(frame[frame > 0], image[image > 0])


def test_no_handwriting_is_in_two_splits_and_labels_are_found(tmp_path, digits):
    images = tmp_path / "t10k-images-idx3-ubyte.gz"
    images.write_bytes(gzip.compress(digits.read_bytes()))
    write_idx(tmp_path / "t10k-labels-idx1-ubyte.gz", np.arange(100) // 10)
    simulator = Simulator("moving-mnist", frames=1, settings={"digits": images})
    used = defaultdict(set)
    for split in ("train", "val", "test"):
        for index in range(40):
            attributes = simulator.clip(index, split).attributes
            np.testing.assert_array_equal(attributes["digit"], attributes["image"] // 10)
            used[split].update(attributes["image"].tolist())
    assert sum(map(len, used.values())) == len(set().union(*used.values())) > 60


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-5], lambda b: b"PNG" + b, lambda b: gzip.compress(b)[:99]]
)
def test_a_bad_idx_file_is_named(tmp_path, digits, damage):
    (tmp_path / "bad").write_bytes(damage(digits.read_bytes()))
    with pytest.raises(InputError, match="bad"):
        Simulator("moving-mnist", settings={"digits": tmp_path / "bad"})


@pytest.mark.real_data
def test_real_mnist():
    images = Path(os.environ["REAL_DATA"]) / "media/mnist/t10k-images-idx3-ubyte.gz"
    clip = Simulator("moving-mnist", settings={"digits": images}).clip()
    labels = gzip.decompress(images.with_name("t10k-labels-idx1-ubyte.gz").read_bytes())[8:]
    assert clip.attributes["digit"].tolist() == [labels[i] for i in clip.attributes["image"]]


@pytest.fixture(scope="module")
def scenes():
    simulator = Simulator("balls2d", frames=16, size=16, settings={"labels": True})
    return [simulator.clip(index) for index in range(900)]


def test_answers_follow_from_the_stored_tracks(scenes):
    names, kinds = SYSTEMS["balls2d"].attribute_names, Counter()
    for clip in scenes:
        present = np.flatnonzero(np.isfinite(clip.radii[0]))
        colours = [names["colour"][code] for code in clip.attributes["colour"][present]]
        shapes = [names["shape"][code] for code in clip.attributes["shape"][present]]
        for asked in clip.labels["questions"]:
            words = asked["question"].rstrip("?").split()
            k = next((colours.index(word) for word in words if word in colours), 0)
            vx, vy = clip.velocities[0, k]
            possible = ["no", "yes"] if clip.collisions[:, k].any() else ["no"]
            allowed = {
                "count": [str(len(present))],
                "colour": [c for c, s in zip(colours, shapes, strict=True) if s == words[-1]],
                "shape": [shapes[k]],
                "direction": [max((vx, "right"), (-vx, "left"), (vy, "down"), (-vy, "up"))[1]],
                "exists": [["no", "yes"][tuple(words[-2:]) in zip(colours, shapes, strict=True)]],
                "moving": [["no", "yes"][bool(vx or vy)]],
                "bounce": possible,
                "collision": possible,
            }[asked["type"]]
            assert asked["answer"] in allowed
            assert asked["type"] in ("bounce", "collision") or len(allowed) == 1
            kinds[asked["type"]] += 1
        energies = (clip.velocities[:, present] ** 2).sum(axis=2)
        assert ("collision" in clip.labels["labels"]) == (np.ptp(energies, axis=0).max() > 1e-7)
        assert clip.collisions.any() == bool({"bounce", "collision"} & set(clip.labels["labels"]))
    assert len(kinds) == 8
    assert min(kinds.values()) > 30


def test_the_question_alone_does_no_better_than_chance(scenes):
    asked = [question for clip in scenes for question in clip.labels["questions"]]
    seen, choices = defaultdict(Counter), defaultdict(set)
    for question in asked[: len(asked) // 2]:
        seen[question["question"]][question["answer"]] += 1
        choices[question["type"]].add(question["answer"])
    held_out = [question for question in asked[len(asked) // 2 :] if question["question"] in seen]
    guessed = np.mean([seen[q["question"]].most_common(1)[0][0] == q["answer"] for q in held_out])
    assert guessed < np.mean([1 / len(choices[q["type"]]) for q in held_out]) + 0.03


def test_a_crowded_room_looks_the_same_when_only_neighbours_are_tried(monkeypatch):
    simulator = Simulator("balls3d", frames=5, size=32, ranges={"count": 24, "radius": 0.05})
    neighbours, found = room._neighbours, []
    monkeypatch.setattr(room, "_neighbours", lambda *x: found.append(neighbours(*x)) or found[-1])
    sifted = simulator.clip(0).frames
    assert np.mean(found) < 0.4
    for value in (True, False):
        monkeypatch.setattr(room, "_neighbours", lambda *_, x=value: np.full((2, 5, 24, 24), x))
        assert np.array_equal(simulator.clip(0).frames, sifted) == value
