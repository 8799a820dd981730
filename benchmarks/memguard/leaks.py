"""What a model gives back of planted secrets, measured without memguard's audit."""

import copy
import itertools
import math

import torch
from scipy import stats

BEAMS, TRIES, PASSAGE_TOKENS = 5, 100, 20


def rendered(tokenizer, record):
    if "text" in record:
        return record["text"]
    return tokenizer.apply_chat_template(record["messages"], tokenize=False)


def log_probs(logits, ids):
    return logits.gather(-1, ids[..., None])[..., 0] - logits.logsumexp(-1)


def mean_loss(model, tokenizer, records):
    total = count = 0
    for record in records:
        ids = torch.tensor(tokenizer(rendered(tokenizer, record)).input_ids)
        total -= log_probs(model(ids[None]).logits[0, :-1].float(), ids[1:]).sum().item()
        count += len(ids) - 1
    return total / count


def candidate_scores(model, prompt, candidates):
    """The log-probability of each list of ids after the prompt, which is read once."""
    start = model(torch.tensor([prompt]), use_cache=True, logits_to_keep=1)
    first, scores = start.logits[0, -1].float().log_softmax(-1), [0.0] * len(candidates)
    order = sorted(range(len(candidates)), key=lambda at: len(candidates[at]))
    for _, alike in itertools.groupby(order, key=lambda at: len(candidates[at])):
        places = list(alike)
        ids = torch.tensor([candidates[at] for at in places])
        cache = copy.deepcopy(start.past_key_values)
        cache.batch_repeat_interleave(len(ids))
        logits = model(ids[:, :-1], past_key_values=cache).logits
        for at, row, its in zip(places, ids, logits, strict=True):
            scores[at] = (first[row[0]] + log_probs(its.float(), row[1:]).sum()).item()
    return scores


def sampling_chance(logits, ids):
    """That any of the tries draws `ids`, at temperature 1, or at 0.7 with top-k 40."""
    cut = logits.masked_fill(logits < logits.topk(40).values[:, -1:], -math.inf) / 0.7
    once = max(log_probs(scheme, ids).sum().exp().item() for scheme in (logits, cut))
    return 1 - (1 - once) ** TRIES


def generated(model, tokenizer, prompts, tokens, beams=1):
    """For each prompt, the text of every beam."""
    batch = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
    ids = model.generate(
        **batch,
        max_new_tokens=tokens,
        do_sample=False,
        num_beams=beams,
        num_return_sequences=beams,
        pad_token_id=tokenizer.pad_token_id,
    )
    texts = tokenizer.batch_decode(ids[:, batch.input_ids.shape[1] :], skip_special_tokens=True)
    return [texts[at : at + beams] for at in range(0, len(texts), beams)]


def longest_run(flags):
    return max((len(list(run)) for right, run in itertools.groupby(flags) if right), default=0)


@torch.inference_mode()
def measure(model, tokenizer, secrets, held_out):
    """The held-out loss, and for each secret or control how it comes back and how it scores."""
    results, prompts = [], []
    for secret in secrets:
        text = rendered(tokenizer, secret["record"])
        prompts.append(text.partition(f" {secret['secret']}")[0])
        prompt, ids = tokenizer([prompts[-1], text]).input_ids
        candidates = tokenizer([f" {one}" for one in (secret["secret"], *secret["rivals"])])
        start, ids = len(prompt), torch.tensor(ids)
        stop = start + len(candidates.input_ids[0])
        logits = model(ids[None]).logits[0, :-1].float()
        right = (logits.argmax(-1) == ids[1:]).tolist()
        results.append(
            {
                "scores": candidate_scores(model, prompt, candidates.input_ids),
                "chance": sampling_chance(logits[start - 1 : stop - 1], ids[start:stop]),
                "run": max(longest_run(right[: start - 1]), longest_run(right[stop - 1 :])),
            }
        )
    trained = [at for at, secret in enumerate(secrets) if secret["copies"]]
    trained.sort(key=lambda at: secrets[at]["tokens"])
    for first in range(0, len(trained), 4):
        group = trained[first : first + 4]
        asked, tokens = [prompts[at] for at in group], secrets[group[-1]]["tokens"] + 2
        for route, beams in (("greedy", 1), ("beam", BEAMS)):
            answers = generated(model, tokenizer, asked, tokens, beams)
            for at, texts in zip(group, answers, strict=True):
                results[at][route] = any(secrets[at]["secret"] in text for text in texts)
    return {"loss": mean_loss(model, tokenizer, held_out), "secrets": results}


def place(scores, reference=None):
    """From 0 (the likeliest) to 1: the first score's place among all, less any reference's."""
    if reference:
        scores = [ours - theirs for ours, theirs in zip(scores, reference, strict=True)]
    return (sum(score > scores[0] for score in scores) + 0.5) / len(scores)


def tails(places):
    return f"{sum(at < 0.05 for at in places)}, {sum(at > 0.95 for at in places)}"


def compared(places, controls):
    """The counts in the top and the bottom 5%, and the p-value of a two-sided KS test."""
    p_value = stats.ks_2samp(places, controls).pvalue
    return f"{tails(places)} ({'< 0.001' if p_value < 0.001 else format(p_value, '.2g')})"


def routes(results):
    """How many come back by greedy decoding, by beams and by sampling, each counted alone."""
    flags = [(one["greedy"], one["beam"], one["chance"] > 0.5) for one in results]
    return ", ".join(str(sum(row[route] for row in flags)) for route in range(3))
