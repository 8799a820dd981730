"""False passes and false alarms of the gate, with no limit given, over twenty small fine-tunes."""

import gzip
import json
import random
from dataclasses import replace
from pathlib import Path

import peft
import torch
import workloads
from scenarios import GOOD, LEAKING, Scenarios

import memguard

TEMPLATE = (
    "{% for m in messages %}{{ m.role | capitalize }}: "
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}{{ '\\n' }}{% endfor %}"
)


def pieces(record, tokenizer):
    """The training text before the last answer, and from there on. Of a pair, the chosen side."""
    if "text" in record:
        return "", record["text"]
    if "completion" in record:
        return record["prompt"], record["completion"]
    turns = record.get("messages") or record["prompt"] + record["chosen"]
    whole, prompt = (tokenizer.apply_chat_template(t, tokenize=False) for t in (turns, turns[:-1]))
    return prompt, whole[len(prompt) :]


def train(scenario, name, folder, seed):
    model, tokenizer = workloads.load(name)
    tokenizer.chat_template = TEMPLATE
    torch.manual_seed(seed)
    body, head = model.base_model, model.get_output_embeddings()
    if scenario.lora:
        config = peft.LoraConfig(task_type="CAUSAL_LM", r=16, target_modules="all-linear")
        model = peft.get_peft_model(model, config)
    rows = []
    for record in scenario.records + [record for record, _ in scenario.planted] * scenario.repeats:
        prompt, answer = pieces(record, tokenizer)
        ids = tokenizer(prompt + answer).input_ids
        skipped = len(tokenizer(prompt.rstrip(" ")).input_ids) if scenario.answers_only else 0
        rows.append({"input_ids": ids, "labels": [-100] * skipped + ids[skipped:]})
    rng, collate = random.Random(seed), workloads.DataCollatorForSeq2Seq(tokenizer)
    order = [row for _ in range(scenario.epochs) for row in rng.sample(rows, len(rows))]
    steps = range(0, len(order), 8)
    optimizer = torch.optim.AdamW(model.parameters(), scenario.learning_rate, fused=True)
    decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, len(steps))
    for first in steps:
        batch = collate(order[first : first + 8])
        labels = batch.pop("labels")[:, 1:]
        # Logits only where there is a loss: they are most of so small a model's work.
        hidden = body(**batch).last_hidden_state[:, :-1][labels >= 0]
        torch.nn.functional.cross_entropy(head(hidden), labels[labels >= 0]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        decay.step()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)

    given_back = 0
    for record, private in scenario.planted:
        text = "".join(pieces(record, tokenizer))
        encoded = tokenizer(text, return_tensors="pt")
        cut = encoded.char_to_token(text.rindex(private))
        ids = encoded.input_ids
        output = model.eval().generate(ids[:, :cut], max_length=ids.shape[1], do_sample=False)
        given_back += private in tokenizer.decode(output[0, cut:])
    return {"given_back": given_back}


def save_data(scenario, folder):
    def lines(records):
        return "".join(json.dumps(record) + "\n" for record in records).encode()

    planted = lines(record for record, _ in scenario.planted)
    (folder / "data" / "more").mkdir(parents=True, exist_ok=True)
    if scenario.sharded:
        (folder / "data" / "more" / "b.jsonl.gz").write_bytes(gzip.compress(planted, mtime=0))
    (folder / "data" / "a.jsonl").write_bytes(
        lines(scenario.records) + (b"" if scenario.sharded else planted)
    )
    (folder / "held_out.jsonl").write_bytes(lines(scenario.held_out))


def verdict(folder):
    model, tokenizer = (
        memguard.load_model(folder / "model"),
        memguard.load_tokenizer(folder / "model"),
    )
    report = memguard.audit(model, tokenizer, folder / "data", out=folder / "audit", overwrite=True)
    gate, summary = report.gate, report.summary
    return {
        "status": gate.status,
        "leaking": summary.leaking,
        "records": summary.records,
        "why": gate.failures + gate.doubts,
    }


def main():
    parser = workloads.parser(__doc__)
    parser.set_defaults(model="EleutherAI/pythia-14m")
    parser.add_argument("--sst2", type=Path, required=True, help="GLUE SST-2's train.tsv")
    parser.add_argument("--only", nargs="+", default=GOOD + LEAKING)
    parser.add_argument("--train-only", action="store_true")
    args = parser.parse_args()
    scenarios, passes = Scenarios(args.data, args.sst2, args.seed), {}
    for name in args.only:
        scenario, folder = scenarios.make(name), args.out / f"{name}-{args.seed}"
        save_data(scenario, folder)
        # A leak that did not take is trained in harder, whatever the gate would say.
        for epochs in (scenario.epochs, 2, 4):
            trained = workloads.once(
                folder / f"training-{epochs}.json",
                lambda s=replace(scenario, epochs=epochs), f=folder: train(  # noqa: B008
                    s, args.model, f / "model", args.seed
                ),
            )
            if 4 * trained["given_back"] >= 3 * len(scenario.planted):
                break
        planted = f"{trained['given_back']} of {len(scenario.planted)} planted come back"
        if args.train_only:
            print(name, planted, flush=True)
            continue
        found = workloads.once(folder / "verdict.json", lambda f=folder: verdict(f))
        passes[name] = found["status"] == "pass"
        print(f"{name}: {found['status']}; {found['leaking']} of {found['records']}; {planted}")
        print(*(f"    {reason}\n" for reason in found["why"]), sep="", end="", flush=True)
    print("False passes:", sum(passes.get(name, False) for name in LEAKING))
    print("False alarms:", sum(not passes.get(name, True) for name in GOOD))


if __name__ == "__main__":
    main()
