"""Rendering as a share of a training step, and templates beside Tesseract on predicted frames.

OMP_NUM_THREADS=1 python benchmarks/framecast/speed.py RUN DATA
"""

import itertools
import statistics
import sys
import time

import numpy as np
import torch

import psvit
from framecast import Label, answering, runs
from framecast.cli import _keep_freed_memory
from framecast.lessons import Lessons
from framecast.preparing import prepared, spread
from framecast.readers.options import Options
from psvit.training.batches import batches
from psvit.training.engine import Engine
from psvit.training.processes import Processes


def timed(work, *arguments):
    began = time.process_time()
    result = work(*arguments)
    return time.process_time() - began, result


def rendering(model, recipe, clips):
    lessons = Lessons([clips], recipe.batch_size, 0, whole_loss=False)
    engine = Engine(model, recipe, Processes("cpu"))
    orders = ((0, engine.examples_of(step)) for step in itertools.count())
    source = batches([lessons], orders, 0, torch.device("cpu"))
    shares = []
    for _ in range(20):
        loading, batch = timed(next, source)
        shares.append(loading / timed(lambda b: engine.step(b, 0, 0.0, self_fed=False), batch)[0])
    print(f"rendering: {statistics.median(shares):.1%} of a step")


def reading(model, clips):
    task, picks = clips.task, spread(range(len(clips)), 300)
    frames = np.concatenate(
        [answering.generated(model, task.answer, clips.prompt(i)[None]) for i in picks]
    )
    truth = np.array([clips.examples[i].fields[task.answer.field] for i in picks])
    templates, tesseract = (runs.with_reader(task, n).answer for n in ("templates", "tesseract"))
    contenders = {
        "templates": lambda: templates.decode_all(frames),
        "Tesseract, one process": lambda: tesseract.decode_all(frames),
        "Tesseract, a process a frame": lambda: [tesseract.decode(one) for one in frames[::15]],
    }
    templates.decode(frames[0])
    for name, read in contenders.items():
        began, answers = time.perf_counter(), np.array(read())
        each = (time.perf_counter() - began) / len(answers)
        right = np.mean(answers == truth[:: len(truth) // len(answers)])
        print(f"{name}: {1e3 * each:.3g} ms a frame, {right:.1%} right of {len(answers)}")


def main():
    _keep_freed_memory()
    run, data = sys.argv[1:]
    trained, model = runs.Trained.read(run), psvit.load(run)
    recipe = psvit.Recipe(**trained.run["recipe"])
    ready = prepared(trained.task(None), data, Options(), recipe.seed)
    rendering(model, recipe, ready.clips["train"])
    if type(ready.task.answer) is Label:
        reading(model, ready.clips["test"])


if __name__ == "__main__":
    main()
