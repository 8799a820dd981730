"""What the growth.py scripts share: timing a job at one size and at ten times that size."""

import argparse
import logging
import tempfile
import time
from pathlib import Path


def seconds(prepare, size, repeats):
    """The least CPU time. `prepare(folder, size)` writes the input, and returns the job."""
    times = []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as folder:
            job, began = prepare(Path(folder), size), time.process_time()
            job()
            times.append(time.process_time() - began)
    return min(times)


def main(sweeps, description):
    """`sweeps` has the smaller size and `prepare`, by name."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("words", nargs="*", help="only the sweeps with one of these in their name")
    parser.add_argument("--repeats", type=int, default=2)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    print("| Input | From | To | CPU seconds | Growth |\n|---|---|---|---|---|")
    for name, (size, prepare) in sweeps.items():
        if not options.words or any(word in name for word in options.words):
            small = seconds(prepare, size, options.repeats + 1)  # the first run imports
            large = seconds(prepare, 10 * size, options.repeats)
            cells = f"{size:,} | {10 * size:,} | {small:.2f}, {large:.2f} | {large / small:.1f}x"
            print(f"| {name} | {cells} |", flush=True)
