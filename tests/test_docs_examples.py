"""The examples of probes, simdata and the kernels run as they are written, on tiny stand-ins."""

import doctest
import logging
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import transformers
from markdown_blocks import PAGES, ROOT, blocks, calls, name_of
from PIL import Image
from probes_kit import SPLITS, STORED, save, tiny
from public_surface import program

pytestmark = pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
# A folder with a hub model's name stands in for it.
MODELS = ["MODEL", "google-bert/bert-base-cased", "openai-community/gpt2"]
MODELS += [f"MODEL@step{step}" for step in (0, 1000, 2000)]
MODELS += [f"EleutherAI/pythia-70m@step{step}" for step in (0, 1000, 143000)]
MODELS += ["run/step-0", "run/step-500"]
SMALLER = {
    ("simdata", "generate"): ["--clips", "10", "--workers", "1"],
    ("simdata", "preview"): ["--clips", "1"],
}
EXAMPLES = [
    page
    for page in PAGES
    if page.parent.name in ("probes", "simdata", "kernels") and page.name != "results.md"
    if blocks(page)
]


def lay_out_for_probes(monkeypatch):
    for name in ("classifiers", "geometry"):
        monkeypatch.setattr(f"probes.method.{name}.MAX_ROUNDS", 1)
        monkeypatch.setattr(f"probes.method.{name}.ROUND_STEPS", 1)
    monkeypatch.setattr("probes.reports.publishing.write_page", lambda *_: None)  # for speed
    monkeypatch.setenv("PROBES_CACHE", "cache")
    for name in ("handlers", "propagate", "level"):  # which the command line sets
        log = logging.getLogger("probes")
        monkeypatch.setattr(log, name, getattr(log, name))
    for seed, name in enumerate(MODELS):
        kind = transformers.AutoModelForMaskedLM
        save(tiny("bert", kind, seed, num_hidden_layers=1), name)
    for split in SPLITS:
        shutil.copy(STORED / f"data/{split}.txt", ".")
        trees = (STORED / f"data/{split}.conllu").read_text()
        Path(f"{split}.conllu").write_text(trees.replace("NOUN\t_\t_", "NOUN\t_\tCase=Nom"))
        Path(f"{split}.csv").write_text(f"text,label\ngood {split},1\ndull {split},0\n")
    shutil.copy(STORED / "data/vectors.txt", "glove.txt")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 14}
    vision = transformers.Dinov2Model(transformers.Dinov2Config(**sizes))
    vision.save_pretrained("facebook/dinov2-small")
    Path("photos").mkdir()
    Image.fromarray(np.eye(20, dtype=np.uint8) * 255).save("photos/1.png")


def run(words, monkeypatch):
    monkeypatch.setattr(sys, "argv", words + SMALLER.get(tuple(words[:2]), []))
    with pytest.raises(SystemExit) as stopped:
        program(words[0]).main()
    assert stopped.value.code == 0, words


@pytest.mark.parametrize("page", EXAMPLES, ids=name_of)
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if page.parent.name == "probes":
        lay_out_for_probes(monkeypatch)
    monkeypatch.setattr(sys, "path", list(sys.path))  # simdata adds a system's folder,
    monkeypatch.delitem(sys.modules, "double_pendulum", raising=False)  # and imports it once
    shutil.copy(ROOT / "packages/simdata/examples/double_pendulum.py", ".")
    for language, code in blocks(page):
        if language == "python":
            exec(code, {"__name__": "__main__"})
        elif language == "pycon":
            session = doctest.DocTestParser().get_doctest(code, {}, page.name, None, 0)
            assert not doctest.DocTestRunner().run(session).failed
        elif language == "bash":
            for words in calls(code):
                if words[1] != "demo":  # each demo has a test of its own
                    run(words, monkeypatch)


def test_the_system_in_the_docs_is_the_example_file():
    (shown,) = (c for kind, c in blocks(ROOT / "docs/simdata/systems.md") if kind == "python")
    assert shown in (ROOT / "packages/simdata/examples/double_pendulum.py").read_text()
