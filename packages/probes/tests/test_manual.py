"""The manual's examples run as they are written, on tiny stand-ins for its models and data."""

import re
import shutil
import subprocess
import textwrap
from pathlib import Path

import numpy as np
import pytest
import transformers
from PIL import Image
from probes_chats import chat_model, labelled, write_lines
from probes_kit import SPLITS, STORED, save, tiny

DOCS = Path(__file__).parents[3] / "docs" / "probes"
PAGES = sorted(p for p in DOCS.glob("*.md") if p.stem not in ("results", "api", "cli"))
pytestmark = pytest.mark.skipif(not PAGES or not shutil.which("bash"), reason="needs docs/, bash")
# A folder with a hub model's name stands in for it.
MODELS = ["distilbert/distilbert-base-uncased", "sentence-transformers/all-MiniLM-L6-v2"]
MODELS += [f"EleutherAI/pythia-70m@step{step}" for step in (0, 1000, 143000)]
MODELS += ["run/step-0", "run/step-500"]
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def blocks(page):
    found = re.findall(r"(?ms)^ *```(bash|python)\n(.*?)^ *```$", page.read_text(encoding="utf-8"))
    return [(language, textwrap.dedent(code)) for language, code in found]


def calls(code):
    """The arguments of each call of probes, as bash expands them when its turn comes."""
    assignments = ""
    for line in code.replace("\\\n", " ").splitlines():
        if re.fullmatch(r'\w+="[^"`]*"', line):
            assignments += line + "\n"
        elif found := re.fullmatch(r"probes (.*?)(?: +#.*)?", line.strip()):
            script = f"{assignments}printf '%s\\0' {found[1]}"
            yield subprocess.check_output(["bash", "-c", script], text=True).split("\0")[:-1]


@pytest.fixture
def stand_ins(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("attention", "classifiers", "structural"):
        monkeypatch.setattr(f"probes.methods.{name}.MAX_ROUNDS", 1)
        monkeypatch.setattr(f"probes.methods.{name}.ROUND_STEPS", 1)
    monkeypatch.setattr("probes.reports.publishing.write_page", lambda *_: None)  # for speed
    monkeypatch.setattr("probes.studies.steering.PROMPTS", ["Well?"])
    for seed, name in enumerate(MODELS):
        save(tiny("bert", transformers.AutoModelForMaskedLM, seed, num_hidden_layers=4), name)
    save(chat_model(num_hidden_layers=4), CHAT_MODEL)
    judge = tiny("bert", transformers.AutoModelForSequenceClassification, id2label={0: "positive"})
    save(judge, "distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    for seed, name in enumerate(("reviews", "phrases", "new")):
        rows = labelled(30, seed, ("positive", "negative"))
        rows = [{"prompt": r["messages"][1]["content"], "label": r["label"]} for r in rows]
        write_lines(Path(f"{name}.jsonl"), rows)
    write_lines(Path("chats.jsonl"), [r | {"user": n // 2} for n, r in enumerate(labelled(30))])
    for split in SPLITS:
        shutil.copy(STORED / f"data/{split}.txt", ".")
        trees = (STORED / f"data/{split}.conllu").read_text()
        Path(f"{split}.conllu").write_text(trees.replace("NOUN\t_\t_", "NOUN\t_\tCase=Nom"))
        Path(f"{split}.csv").write_text(f"text,label\ngood {split},1\ndull {split},0\n")
    rows = (f"film {n},{n // 2 % 2}\n" for n in range(40))
    Path("reviews.csv").write_text("text,label\n" + "".join(rows))
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28}
    vision = transformers.Dinov2Model(transformers.Dinov2Config(**sizes))
    vision.save_pretrained("facebook/dinov2-small")
    Path("photos").mkdir()
    Image.fromarray(np.eye(20, dtype=np.uint8) * 255).save("photos/1.png")


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda p: p.name)
@pytest.mark.usefixtures("stand_ins")
def test_a_pages_examples_run_in_order(page, run):
    names = {"__name__": "__main__"}
    for language, code in blocks(page):
        if language == "python":
            exec(code, names)
        for words in calls(code) if language == "bash" else ():
            if words[0] != "demo":  # which has a test of its own
                status, _, error = run(*words)
                assert status == 0, (words, error)
