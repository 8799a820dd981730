"""Track each video in one pass from its first box, as OTB scores it, beside the two baselines.

python benchmarks/framecast/whole_videos.py RUN DATA ...
"""

import functools
import sys

import numpy as np

import framecast
from framecast.codecs.boxes import SEARCH
from framecast.metrics import iou
from framecast.readers import ReadOptions, read_examples
from framecast.tracking.windows import follow, match_templates

TASK = framecast.TASKS["tracking"]


def scores(run, video):
    truth, match = video.boxes, functools.partial(match_templates, SEARCH)
    found = {
        "model": framecast.predict(run, video.video, truth[0], task="tracking")[0],
        "template matching": np.vstack([x for x, _ in follow([video], len(truth), SEARCH, match)]),
        "still box": truth[:1].repeat(len(truth), axis=0),
    }
    return {name: iou(boxes, truth)[1:].mean() for name, boxes in found.items()}


def main(run, *sources):
    for data in sources:
        segments = (x.fields["video"] for x in read_examples(TASK, data, ReadOptions()))
        rows = [scores(run, video) for video in segments if not video.start]
        means = (f"{name} {np.mean([row[name] for row in rows]):.3f}" for name in rows[0])
        print(f"{data}, {len(rows)} videos: IoU of {', '.join(means)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
