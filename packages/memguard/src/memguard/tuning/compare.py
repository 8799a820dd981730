"""The public `compare`: it runs a comparison, and writes its files."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from memguard._common.errors import InputError
from memguard._common.files import write_text
from memguard._common.output import OutputFolder
from memguard.data.options import DataOptions, resumed
from memguard.data.sources import Records
from memguard.reports.comparison_page import comparison_page
from memguard.tuning.comparison import Arm, Comparison
from memguard.tuning.recipe import Recipe


def compare(
    models: Sequence[str] | str,
    records: Records,
    out: str | os.PathLike[str],
    *,
    held_out: Records | None = None,
    options: DataOptions | None = None,
    recipe: Recipe | None = None,
    arms: Mapping[str, Arm] | None = None,
    seeds: int = 3,
    looks: int = 6,
    audited: int = 1000,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Train each model without a defence and with each of `arms`, and recommend a setting.

    No weights are kept. Called again after an interruption, it goes on from the last finished run.

    Args:
        models: One or several hub names or folders.
        records: The training data, in any form that `audit` reads.
        out: The folder for comparison.json and comparison.html.
        held_out: Records to measure quality on. By default, a tenth of the distinct records.
        options: How to read and render the data.
        recipe: How to train.
        arms: By name. The default is Goldfish, both regularisers and, given copies, deduplication.
        seeds: How many runs each arm gets. Their seeds count up from the recipe's.
        looks: How many times in each run leaks and quality are measured.
        audited: The most distinct records to test each time, the most repeated first.
        overwrite: Start afresh in a used folder. Earlier results move aside.

    Returns:
        What comparison.json holds: each model's `table`, `recommended` setting and `trials`.

    Raises:
        InputError: If an arm cannot work on this data, or `out` holds another job's results.
    """
    names = [os.fspath(models)] if isinstance(models, str | os.PathLike) else list(map(str, models))
    folder, recipe = Path(out).expanduser(), recipe or Recipe()
    if min(len(names), seeds, looks, audited) < 1:
        raise InputError("Give at least one model, and 1 or more for seeds, looks and audited.")
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise InputError("compare runs in one process. Start it without a launcher.")
    inputs = (*names, records, held_out)
    files = ("comparison.html", "comparison.json")
    output = OutputFolder(folder, "compare", files, inputs=inputs, overwrite=overwrite)
    output.check()
    options = resumed(options, folder, overwrite=overwrite)
    sizes = {"seeds": seeds, "looks": looks, "audited": audited}
    comparison = Comparison(names, records, held_out, options, recipe, arms, **sizes)
    with output:
        work = output.start()
        results = comparison.run(work)
        write_text(work / "comparison.html", comparison_page(results))
        write_text(work / "comparison.json", json.dumps(results, indent=1))
    return results
