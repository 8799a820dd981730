"""`steer`: what a probe's direction does to a model's replies, beside random directions."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from probes._common.errors import InputError, at_line, check_at_least
from probes._common.progress import with_progress
from probes.corpus import Chat, Sentence
from probes.features.alignment import start_token
from probes.features.layers import evaluating
from probes.features.loading import quiet_transformers
from probes.features.models import TextModel
from probes.metrics import Counts, Floats
from probes.readers.records import Columns, Data, name_of, read_rows
from probes.results import MODEL, Result, ResultBuilder, Score
from probes.saved.scoring import Scorer, encoder_for
from probes.saved.steering import direction_of, edit
from probes.studies.judges import ReplyJudge

JUDGED, LOSS, REMOVED = "judged", "own loss", "removed"
MOST_LOSS_RISE = 1.0  # nats a token. Past that, the model is broken and not steered
_BATCH = 32
_LEAST_PROMPTS = 10  # for a bootstrap to be trusted
# These and the text below were written for this project, to lean no way.
PROMPTS = (
    *("How was your day?", "Tell me about the last film you saw.", "Describe your neighbour."),
    *("What do you think of this town?", "Write the first line of a story.", "Describe a meal."),
    *("What should I do this weekend?", "Give me your opinion of the book.", "How is work going?"),
    *("Tell me about the hotel.", "What happened at the meeting?", "Say something about music."),
    *("Write a short note to a friend.", "What was the trip like?", "Review a phone in one line."),
    "What is on your mind?",
)
NEUTRAL = (
    "The river rises in the hills to the north and flows south for about ninety kilometres. Three "
    "bridges cross it, and the oldest was built of stone. To measure its depth, lower a weighted "
    "line until it touches the bed, and then read the mark at the surface. The library opens at "
    "nine on weekdays. Books are shelved by subject, and a card allows ten loans at a time."
)


@dataclass(frozen=True)
class Plan:
    towards: str | None  # a class, or None for a number
    strengths: Sequence[float]
    controls: int
    new_tokens: int

    def __post_init__(self) -> None:
        check_at_least(1, random_directions=self.controls, new_tokens=self.new_tokens)
        if not any(self.strengths) or not np.isfinite(self.strengths).all():
            raise InputError("Give at least one strength that is not 0, such as -4,4.")


def encode_prompts(
    run: ResultBuilder, scorer: Scorer, prompts: Data | None, plan: Plan
) -> list[tuple[str, Tensor]]:
    """Each one's text and ids. A model with a chat template is asked as a user."""
    model, path = scorer.model, name_of([] if prompts is None else prompts, "prompts")
    if not model.is_causal:
        raise InputError(f"Steering needs a model that generates, and {model.name} is an encoder.")
    encoder = encoder_for(dataclasses.replace(scorer.stored.settings, pooling="last"), model)
    columns = Columns(chat=bool(encoder.template.source), has_labels=False)
    found = []
    for sentence in read_rows(PROMPTS if prompts is None else prompts, columns, "prompts"):
        ids = encoder.spell(_open_ended(run, sentence, path), path).encoded.ids
        if len(ids) + plan.new_tokens > (model.max_tokens or np.inf):
            problem = f"{len(ids):,} tokens and {plan.new_tokens:,} new ones exceed the model's"
            raise at_line(path, sentence.line, f"{problem} {model.max_tokens:,}. Shorten either.")
        found.append((sentence.text, torch.from_numpy(ids).long()))
    if not found:
        raise InputError(f"{path} holds no prompt.")
    run.notes += encoder.notes(path.name, len(found), [])
    return found


def _open_ended(run: ResultBuilder, sentence: Sentence, path: Path) -> Sentence:
    chat = sentence.given
    if not isinstance(chat, Chat) or chat.turns[-1]["role"] != "assistant" or not chat.turns[1:]:
        return sentence
    run.notes.append(f"{path.name}: a chat's last reply is left out, for the model to write.")
    return dataclasses.replace(sentence, given=Chat(chat.turns[:-1], chat.variables))


def steer(
    run: ResultBuilder,
    scorer: Scorer,
    prompts: Sequence[tuple[str, Tensor]],
    judge: ReplyJudge,
    plan: Plan,
) -> Result:
    stored, model = scorer.stored, scorer.checked
    if not hasattr(model.module, "generate") or model.module.get_output_embeddings() is None:
        raise InputError(f"{model.name} has no language-modelling head, so it cannot generate.")
    target, layer = plan.towards or stored.settings.label, stored.settings.layer
    judged: dict[tuple[str, str], Floats] = {}
    losses: dict[tuple[str, str], float] = {}
    replies: dict[str, list[str]] = {}
    for condition, variant, change in with_progress("Steering", list(_trials(run, scorer, plan))):
        with model.layers.hook(layer, change, first=True), evaluating(model.module):
            texts = _replies(model, [ids for _, ids in prompts], plan.new_tokens)
            losses[condition, variant] = loss = _neutral_loss(model)
        judged[condition, variant] = values = np.asarray(judge.score(texts), float)
        if values.shape != (len(texts),) or not np.isfinite(values).all():
            raise InputError("The judge must return one finite number for each reply.")
        place: dict[str, Any] = {"layer": layer, "variant": variant, "selected": variant == "0"}
        run.add(target, JUDGED, condition, Counts(values, np.ones(len(values))), **place)
        run.scores += [Score(target, LOSS, condition, loss, **place)] * bool(np.isfinite(loss))
        replies |= {variant: texts} if condition == MODEL else {}
    run.details |= {"prompts": [text for text, _ in prompts], "replies": replies}
    run.details["verdict"] = _verdict(run, target, judged, losses)
    if judge.doubt:
        outcome = "The replies cannot be judged."
        run.details["verdict"] = {"tone": "unsure", "outcome": outcome, "evidence": judge.doubt}
    settings = vars(plan) | {"strengths": sorted({0.0, *map(float, plan.strengths)})}
    return run.build(model.name, **settings, layer=layer, judge=judge.name)


def _trials(
    run: ResultBuilder, scorer: Scorer, plan: Plan
) -> Iterator[tuple[str, str, Callable[[Tensor], Tensor]]]:
    """The condition, the strength or removal, and its edit. No strength is tried once for all."""
    controls = {f"random {n}": run.seed * plan.controls + n for n in range(1, plan.controls + 1)}
    for condition, seed in {MODEL: None, **controls}.items():
        direction = direction_of(stored := scorer.stored, plan.towards, seed)
        for strength in sorted({0.0, *map(float, plan.strengths)}):
            if strength or condition == MODEL:
                yield condition, f"{strength:g}", edit(stored, direction, strength, remove=False)
        yield condition, REMOVED, edit(stored, direction, 0, remove=True)


def _replies(model: TextModel, prompts: Sequence[Tensor], new_tokens: int) -> list[str]:
    """Greedy, so that only the edit differs between trials."""
    tokenizer, texts = model.tokenizer, []
    ends = (tokenizer.pad_token_id, tokenizer.eos_token_id, 0)
    padding = next(own for own in ends if own is not None)
    for start in range(0, len(prompts), _BATCH):
        batch = list(prompts[start : start + _BATCH])
        ids = pad_sequence(batch, True, padding, "left").to(model.device)
        mask = pad_sequence([torch.ones_like(own) for own in batch], True, 0, "left")
        options = {"do_sample": False, "num_beams": 1, "max_new_tokens": new_tokens}
        options |= {"pad_token_id": padding, "use_cache": True, "return_dict_in_generate": False}
        with quiet_transformers():
            out = model.module.generate(
                input_ids=ids, attention_mask=mask.to(ids.device), **options
            )
        texts += tokenizer.batch_decode(out[:, ids.shape[1] :], skip_special_tokens=True)
    return texts


@torch.no_grad()
def _neutral_loss(model: TextModel) -> float:
    ids = model.tokenizer(NEUTRAL, add_special_tokens=False, verbose=False)["input_ids"]
    ids = [own for own in (start_token(model), *ids) if own is not None][: model.max_tokens]
    tokens = torch.tensor(ids, device=model.device)
    logits = model.module(input_ids=tokens[None]).logits[0, -len(ids) : -1].float()
    return float(torch.nn.functional.cross_entropy(logits, tokens[1:].to(logits.device)))


def _verdict(
    run: ResultBuilder,
    target: str,
    judged: dict[tuple[str, str], Floats],
    losses: dict[tuple[str, str], float],
) -> dict[str, str]:
    """By the slope of the judge's score against the strength, where the model still works."""
    tried = [variant for condition, variant in judged if condition == MODEL and variant != REMOVED]
    usable = [own for own in tried if losses[MODEL, own] <= losses[MODEL, "0"] + MOST_LOSS_RISE]
    if len(usable) < 2:
        evidence = "Its loss rose by over a nat. Try lower --strengths."
        return {
            "tone": "unsure",
            "outcome": "Every strength broke the model.",
            "evidence": evidence,
        }
    x = np.array(list(map(float, usable)))

    def slopes(condition: str) -> Floats:
        """One for each prompt."""
        y = [judged[MODEL if own == "0" else condition, own] for own in usable]
        return np.asarray(np.polyfit(x, np.array(y), 1)[0])

    own = slopes(MODEL)
    rival = max(abs(slopes(name).mean()) for name, _ in judged if name != MODEL)
    low, high = run.bootstrap(len(own)).interval(Counts(own, np.ones(len(own))))
    tone, verb = "bad", "did not move"
    if len(own) >= _LEAST_PROMPTS and (low or 0) > rival + 1e-9:
        tone, verb = "good", "moved"
    elif own.mean() > rival + 1e-9:
        tone, verb = "unsure", "did not clearly move"
    evidence = (
        f"From strength {x[0]:g} to {x[-1]:g}, the judge's score for {target} changes by "
        f"{own.mean():+.3f} a unit (95% interval {low:+.3f} to {high:+.3f}), and with a random "
        f"direction by {rival:.3f} at most."
    )
    outcome = f"The direction {verb} the replies more than random ones did."
    return {"tone": tone, "outcome": outcome, "evidence": evidence}
