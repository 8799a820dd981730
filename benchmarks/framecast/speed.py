"""Rendering as a share of a training step, and templates beside Tesseract on predicted frames.

OMP_NUM_THREADS=1 python benchmarks/framecast/speed.py TASK=DATA ... [--run RUN]
"""

import argparse
import tempfile
import time
from collections import Counter
from dataclasses import replace

import numpy as np

import psvit
from framecast import TASKS, frame_cache, generate
from framecast._common.cli import keep_freed_memory
from framecast.checkpoint import Checkpoint
from framecast.dataset import ClipDataset, Sampler, load_data, subsample
from framecast.readers import ReadOptions, read_examples
from framecast.settings import resolve_settings
from framecast.splits import Hasher
from framecast.tasks import fitted, with_reader

STEPS = 20


def rendering(task, examples):
    """Median CPU times, with the tiny preset, on a sample of the examples."""
    chosen = resolve_settings("tiny", [task], {"steps": STEPS + 1, "workers": 0})
    size = chosen.recipe.batch_size
    sample = subsample(examples, STEPS * size)
    task = fitted(chosen.applied_to(task), sample)
    sampler = Sampler([ClipDataset(task, sample, Hasher())], size, 0, whole_loss=False)
    starts, rendered = {}, Counter()

    def timed(number):
        began, example = time.process_time(), sampler(number)
        starts.setdefault(number // size, began)
        rendered[number // size] += time.process_time() - began
        return example

    shape = {"image_size": 64, "context": task.most_frames - 1} | chosen.model
    model = psvit.PSViT(psvit.PSViTConfig.preset("tiny", **shape))
    recipe, unscored = replace(chosen.recipe, validations=1), psvit.Validation(0.0, {})
    with tempfile.TemporaryDirectory() as out:
        psvit.fit(model, timed, out, recipe=recipe, validate=lambda _: unscored, device="cpu")
    step = 1e3 * np.median(np.diff([starts[n] for n in range(STEPS + 1)]))
    share = 1e3 * np.median(list(rendered.values())) / step
    print(f"{task.name}: rendering is {share:.1%} of a step of {step:.0f} ms", flush=True)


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
        frame_cache.MOST_CACHED_BYTES = 0
    for name, data in (pair.split("=") for pair in arguments.pairs):
        if arguments.run:
            ready = load_data(Checkpoint(arguments.run).task(name), data, ReadOptions(), 0)
            reading(psvit.load(arguments.run), ready.splits["test"])
        else:
            rendering(TASKS[name], read_examples(TASKS[name], data, ReadOptions()))


if __name__ == "__main__":
    main()
