"""Rendering as a share of a training step, and templates beside Tesseract on predicted frames.

OMP_NUM_THREADS=1 python benchmarks/framecast/speed.py TASK=DATA ... [--run RUN]
"""

import argparse
import itertools
import time

import numpy as np
import torch

import psvit
from framecast import TASKS, dataset, generate
from framecast._common.cli import keep_freed_memory
from framecast.checkpoint import Checkpoint
from framecast.dataset import ClipDataset, Sampler, load_data, subsample
from framecast.readers import ReadOptions, read_examples
from framecast.splits import Hasher
from framecast.tasks import fitted, with_reader
from framecast.training import resolve_settings
from psvit.training.batches import batches
from psvit.training.engine import Engine
from psvit.training.processes import Processes


def timed(work, *arguments):
    began = time.process_time()
    result = work(*arguments)
    return time.process_time() - began, result


def rendering(task, examples):
    """Median CPU times, with the tiny preset, on a sample of the examples."""
    chosen = resolve_settings("tiny", [task], {}, is_new=True)
    recipe, sample = chosen.recipe, subsample(examples, 20 * chosen.recipe.batch_size)
    task = fitted(task, sample)
    shape = {"image_size": 64, "context": task.most_frames - 1} | chosen.model
    engine = Engine(
        psvit.PSViT(psvit.PSViTConfig.preset("tiny", **shape)), recipe, Processes("cpu")
    )
    sampler = Sampler([ClipDataset(task, sample, Hasher())], recipe.batch_size, 0, whole_loss=False)
    orders = ((0, engine.examples_of(step)) for step in itertools.count())
    source, times = batches([sampler], orders, 0, torch.device("cpu")), []
    for _ in range(20):
        loading, batch = timed(next, source)
        times.append([loading, timed(lambda b: engine.step(b, 0, 0.0, self_fed=False), batch)[0]])
    loading, learning = 1e3 * np.median(times, axis=0)
    step = loading + learning
    print(f"{task.name}: rendering is {loading / step:.1%} of a step of {step:.0f} ms", flush=True)


def reading(model, clips):
    task, picks = clips.task, subsample(range(len(clips)), 300)
    frames = np.concatenate(
        [generate.generate_frames(model, task.answer, clips.prompt(i)[None]) for i in picks]
    )
    truth = np.array([clips.examples[i].fields[task.answer.field] for i in picks])
    templates, tesseract = (with_reader(task, n).answer for n in ("templates", "tesseract"))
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
    keep_freed_memory()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", nargs="+", metavar="TASK=DATA")
    parser.add_argument("--run", help="time the readers on this model's frames, not rendering")
    parser.add_argument("--no-file", action="store_true", help="decode media again at each step")
    arguments = parser.parse_args()
    if arguments.no_file:
        dataset.MOST_CACHED_BYTES = 0
    for name, data in (pair.split("=") for pair in arguments.pairs):
        if arguments.run:
            ready = load_data(Checkpoint(arguments.run).task(name), data, ReadOptions(), 0)
            reading(psvit.load(arguments.run), ready.splits["test"])
        else:
            rendering(TASKS[name], read_examples(TASKS[name], data, ReadOptions()))


if __name__ == "__main__":
    main()
