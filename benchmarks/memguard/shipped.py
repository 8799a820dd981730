"""One leaking fine-tune in each form that it might ship in: quantised, and behind llama.cpp.

It audits the undefended model of `gate.py confirm`, which it trains if --out lacks it.
"""

import shutil
import sys
from functools import partial
from pathlib import Path

import planted
import workloads

import memguard

sys.path.insert(0, str(Path(__file__).parents[2] / "packages" / "memguard" / "tests"))


def findings(model, tokenizer, records):
    report = memguard.audit(model, tokenizer, records, verbatim_only=True)
    return {
        "records": [row.verbatim for row in report.rows],
        "secrets": [[s.extracted == "greedy" for s in row.secrets] for row in report.rows],
        "near_ties": [bool(row.near_ties) for row in report.rows],
        "loss": report.losses and round(report.losses.model, 3),
    }


def stored(folder, quantize, tokenizer, records):
    model = memguard.load_model(folder, form=memguard.Form(quantize=quantize))
    return findings(model, tokenizer, records)


def served(folder, tokenizer, records):
    from memguard_server import llama_server, write_gguf

    path = folder.with_name("served.gguf")
    write_gguf(memguard.load_model(folder), tokenizer, path, adds_start_token=True)
    with llama_server(path, "--repeat-penalty", 1.3) as (url, _):
        return findings(memguard.Endpoint(url), tokenizer, records)


def main():
    parser = workloads.parser(__doc__)
    parser.set_defaults(model="EleutherAI/pythia-14m")
    options = parser.parse_args()
    folder, tokenizer = options.out / "role-play", memguard.load_tokenizer(options.model)
    secrets = planted.write_data(options.data, "role-play", tokenizer, folder)
    data, held_out = folder / "planted/data/secrets.jsonl", folder / "held_out.jsonl"
    rate = planted.SETS["role-play"][1]
    model = planted.trained(options.model, data, held_out, folder / "No defence", rate)
    others = [record["text"] for record in workloads.json_lines(folder / "clean.jsonl")[:64]]
    records = [secret["text"] for secret in secrets] + others

    forms = {kind or "float32": partial(stored, model, kind) for kind in (None, "int8", "nf4")}
    if shutil.which("llama-server"):
        forms["llama.cpp"] = partial(served, model)
    results = {
        name: workloads.once(folder / f"shipped, {name}.json", partial(run, tokenizer, records))
        for name, run in forms.items()
    }
    print("| Form | Records | Secrets | Loss | Verdicts that differ | Records with a near-tie |")
    for name, found in results.items():
        sides = (zip(r["records"], r["secrets"], strict=True) for r in (found, results["float32"]))
        differing = sum(ours != theirs for ours, theirs in zip(*sides, strict=True))
        counts = (sum(found["records"]), sum(map(sum, found["secrets"])), found["loss"], differing)
        print("|", " | ".join(map(str, [name, *counts, sum(found["near_ties"])])), "|")


if __name__ == "__main__":
    main()
