"""Three studies of a small model, on a small treebank."""

from pathlib import Path

from probes._common.errors import check_at_least
from probes._common.files import PathLike
from probes._common.output import OutputFolder
from probes.corpus import Splits
from probes.features.network import Network
from probes.features.sources import require_network
from probes.reports.publishing import publish_demo
from probes.results import Result
from probes.studies.ancestors import ancestors
from probes.studies.demo_treebank import write_treebank
from probes.studies.heads import heads
from probes.studies.structure import structure

_WRITTEN = {"treebank", "ancestors/result.json", "structure", "heads", "index.html", "figures"}


def demo(
    out: PathLike,
    *,
    model: PathLike = "distilbert/distilbert-base-uncased",
    seed: int = 0,
    device: str = "auto",
    overwrite: bool = False,
) -> list[Result]:
    """Write the treebank to `out/treebank`, and run `ancestors`, `structure` and `heads` on it."""
    check_at_least(0, seed=seed)
    with OutputFolder(out, "demo", _WRITTEN, inputs=[model], overwrite=overwrite) as folder:
        Network(require_network(model, "demo"), "auto", device)  # a wrong name moves nothing
        results = _studies(model, folder.path, folder.start() / "cache", seed, device)
        publish_demo(results, folder.path)
    return results


def _studies(model: PathLike, folder: Path, cache: Path, seed: int, device: str) -> list[Result]:
    write_treebank(folder / "treebank", seed)
    sentiment, trees = (
        Splits(*(folder / "treebank" / f"{split}.{suffix}" for split in Splits._fields))
        for suffix in ("txt", "conllu")
    )
    return [
        ancestors(
            model,
            *sentiment,
            out=folder / "ancestors",
            controls=["random-weights"],
            seeds=1,
            seed=seed,
            cache=cache,
            device=device,
        ),
        structure(
            model,
            *trees,
            out=folder / "structure",
            ranks=(4, 32),
            seed=seed,
            cache=cache,
            device=device,
        ),
        heads(
            model,
            trees.dev,
            trees.test,
            out=folder / "heads",
            min_arcs=20,
            seed=seed,
            device=device,
        ),
    ]
