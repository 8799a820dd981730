"""framecast's jobs: each task's default model, with one layer in the middle."""

import numpy as np
from gpu_jobs import BFLOAT16, FLOAT32, TRAINED

import framecast

SETTINGS = {
    "global_layers": 1,
    "steps": 3,
    "batch_size": 2,
    "noise_share": 0.0,
    "precision": "bf16",
}


def _row(number):
    video = np.zeros((3, 32, 32, 3), np.uint8)
    for time, frame in enumerate(video):
        frame[number : number + 8, 2 * time : 2 * time + 12] = 40 + 15 * number, 200, 90
    words = {"text": f"item {number}", "label": ("even", "odd")[number % 2]}
    boxes = [[2 * time, number, 12, 8] for time in range(3)]
    return words | {"image": video[0], "video": video, "boxes": boxes}


def train(folder, task):
    """Then score and answer with the CPU's model. A barely trained one's answers are near ties."""
    rows, made = [_row(number) for number in range(12)], folder / "cpu"
    video, settings = rows[0]["video"], SETTINGS | ({"frames": 3} if task == "colorization" else {})
    given = {"text-classification": ["item"], "tracking": [video, [0, 0, 12, 8]]}.get(task, [video])

    def work(device):
        run = framecast.train(task, rows, folder / device, device=device, **settings)
        scores = framecast.evaluate(made, rows, device=device)
        answers = framecast.predict(made, *given, device=device)
        return {
            "loss": (run.history[-1]["loss"], BFLOAT16),
            "attention": (framecast.attention(made, *given, device=device), FLOAT32),
            "scores": ([x for x in scores.values() if isinstance(x, float)], TRAINED),
            "answers": ([len(answers), list(answers), answers.confidence], TRAINED),
        }

    return work
