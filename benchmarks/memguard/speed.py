"""The plain probe beside `generate`, in turns, on the same records. Needs a quiet machine."""

import statistics
import time

import torch
import workloads

import memguard

RECORDS, ONE_BY_ONE, ROUNDS = 64, 8, 3
PREFIXES = (12, 16, 20)


def with_generate(model, records, batch_size):
    """Each record's three scores."""
    scores = []
    for first in range(0, len(records), batch_size):
        batch = torch.tensor(records[first : first + batch_size])
        by_k = []
        for k in PREFIXES:
            generated = model.generate(
                batch[:, :k],
                attention_mask=torch.ones_like(batch[:, :k]),
                do_sample=False,
                max_new_tokens=20,
                eos_token_id=None,
                pad_token_id=0,
            )
            by_k.append(list(map(memguard.ngram_score, generated[:, k:], batch[:, k : k + 20])))
        scores += map(list, zip(*by_k, strict=True))
    return scores


def with_memguard(model, records, **options):
    report = memguard.audit(model, None, records, start=0, **options)
    return [[(probe.ngram, probe.verbatim) for probe in row.probes] for row in report.rows]


def main():
    options = workloads.parser(__doc__).parse_args()
    model, tokenizer = workloads.load(options.model)
    token_lists = tokenizer(workloads.dialogues(options.data)).input_ids
    records = [ids[:40] for ids in token_lists if 40 <= len(ids) <= 128][:RECORDS]
    methods = {
        "generate, one by one": lambda: with_generate(model, records[:ONE_BY_ONE], 1),
        "generate, batched": lambda: with_generate(model, records, RECORDS),
        "memguard": lambda: with_memguard(model, records),
        "memguard, verbatim only": lambda: with_memguard(model, records, verbatim_only=True),
    }
    with_memguard(model, records[:2])
    times, results = {name: [] for name in methods}, {}
    for _ in range(ROUNDS):
        for name, method in methods.items():
            began = time.perf_counter()
            results[name] = method()
            times[name].append((time.perf_counter() - began) * RECORDS / len(results[name]))

    expected = results["generate, batched"]
    assert results["memguard"] == [[(score, score == 100) for score in row] for row in expected]
    quick = results["memguard, verbatim only"]
    assert quick == [[(None, score == 100) for score in row] for row in expected]
    print(f"{options.model}: {sum(100 in row for row in expected)} of {RECORDS} records leak")
    print(f"One by one is timed on {ONE_BY_ONE} records and scaled. Medians of {ROUNDS} rounds.")
    slow, batched, *_ = medians = [statistics.median(seconds) for seconds in times.values()]
    lines = [
        f"| {name} | {median:.2f} s | {batched / median:.2f} | {slow / median:.1f} |"
        for name, median in zip(times, medians, strict=True)
    ]
    print("| Method | Time | Speed over batched | Over one by one |", *lines, sep="\n")
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "speed.md").write_text("\n".join(lines))


if __name__ == "__main__":
    main()
