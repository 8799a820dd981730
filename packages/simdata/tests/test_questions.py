from collections import Counter, defaultdict

import numpy as np
import pytest

from simdata import SYSTEMS, Simulator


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
