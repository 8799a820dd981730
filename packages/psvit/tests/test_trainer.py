import os

import psvit_kit as kit
import pytest
import torch

import psvit
from psvit import InputError, Recipe

CLIPS = kit.drifting()


def test_a_finished_run_whose_state_was_deleted_is_not_trained_over(tmp_path):
    first = fit(tmp_path, example)[1]
    (tmp_path / "resume.safetensors").unlink()
    assert fit(tmp_path, lambda _: pytest.fail("it trains again"))[1] == first


def fit(folder, example, validate=lambda model: 0.0, **settings):
    model = kit.model(image_size=16, channels=1, merges=0, patch_size=8)
    recipe = Recipe(**{"steps": 8, "batch_size": 2, "validations": 4} | settings)
    return model, psvit.fit(model, example, folder, recipe=recipe, validate=validate)


def example(number):
    return torch.tensor(CLIPS[number % len(CLIPS)])


def poisoned(number):
    return example(number) / (255 if number < 13 else float("nan"))


def test_a_nan_stops_the_run_and_the_last_good_checkpoint_survives(tmp_path):
    with pytest.raises(InputError, match=r"NaN or infinite at step 7.*keeps the model of step 6"):
        fit(tmp_path, poisoned)
    assert all(weight.isfinite().all() for weight in psvit.load(tmp_path).parameters())


def test_a_truncated_state_falls_back_to_the_one_before(tmp_path, caplog):
    with pytest.raises(InputError):
        fit(tmp_path / "hurt", poisoned)
    os.truncate(tmp_path / "hurt/resume.safetensors", 500)
    runs = [fit(tmp_path / name, example)[1] for name in ("hurt", "whole")]
    assert "goes on from step 4" in caplog.text
    torch.testing.assert_close(*(kit.last_weights(run.folder) for run in runs))
    os.truncate(tmp_path / "hurt/model.safetensors", 5000)
    with pytest.raises(InputError, match=r"model\.safetensors is truncated"):
        psvit.load(tmp_path / "hurt")


def test_the_best_checkpoint_is_by_the_callers_score(tmp_path):
    scores, seen = iter([3, 1, float("nan"), 2]), []

    def validate(model):
        seen.append(model.head.weight.clone())
        return next(scores)

    model, run = fit(tmp_path, example, validate)
    assert (run.best_step, run.best_score) == (4, 1)
    assert torch.equal(psvit.load(tmp_path).head.weight, seen[1])
    assert torch.equal(model.head.weight, seen[1])


def test_a_masked_frame_and_padding_teach_nothing(tmp_path):
    def masked(last, weight):
        def make(number):
            frames = example(number)[: 4 + number % 2]
            frames[-1] = last
            return {
                "frames": frames,
                "loss_mask": torch.tensor([1.0] * (len(frames) - 1) + [weight]),
            }

        return kit.last_weights(fit(tmp_path / f"{last} {weight}", make, noise="none")[1].folder)

    torch.testing.assert_close(masked(0, 0), masked(255, 0))
    with pytest.raises(AssertionError):
        torch.testing.assert_close(masked(0, 1), masked(255, 1))


def test_shown_frames_are_fed_in_and_are_never_targets(tmp_path):
    def trained(name, change):
        def make(number):
            return {"frames": example(number), "shown": change(example(number).clone())}

        return kit.last_weights(fit(tmp_path / name, make, noise="none")[1].folder)

    plain = trained("plain", lambda frames: frames)
    torch.testing.assert_close(plain, trained("last", lambda x: torch.cat([x[:-1], 0 * x[-1:]])))
    with pytest.raises(AssertionError):
        torch.testing.assert_close(plain, trained("first", lambda x: torch.cat([0 * x[:1], x[1:]])))
    with pytest.raises(InputError, match="shape of its frames"):
        trained("short", lambda frames: frames[1:])
