"""A record's training text, and where in it the supervised characters lie."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from memguard.data.contents import Chat, Message, Pair, Texts
from memguard.data.encoding import detect_encoding
from memguard.data.options import DataOptions
from memguard.data.tasks import TASKS
from memguard.data.templates import format_parts, is_template_file
from memguard.data.turn_spans import turn_spans
from memguard.errors import InputError
from memguard.example import Source, Span, Turn

_ALPACA = "Below is an instruction that describes a task{}. " + (
    "Write a response that appropriately completes the request.\n\n### Instruction:\n"
)
_ALPACA_CONTEXT = ", paired with an input that provides further context"

_TURN = (
    "{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.get('function', call) | tojson }}{% endfor %}"
)
_CHAT_TEMPLATES = {
    "roles": "{% for m in messages %}{{ m.role | capitalize }}: "
    + _TURN
    + "{{ '\\n' }}{% endfor %}",
    "chatml": (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n" + _TURN + "<|im_end|>\n{% endfor %}"
    ),
}


@dataclass(frozen=True, repr=False)
class Rendered:
    text: str
    supervised: list[Span]
    turns: list[Turn]
    # The name that the report gives to this rendering.
    template: str
    has_special_tokens: bool = False
    unrendered_turns: int = 0


Piece = str | tuple[str, bool, str, str]


class Renderer:
    def __init__(self, tokenizer: Any, options: DataOptions) -> None:
        self._tokenizer, self._options = tokenizer, options
        self._format = format_parts(options.template)
        self._all = options.supervise != "answers"
        self._chat_name, self._chat_template = self._choose_chat_template()

    def render(self, content: Texts | Pair | Chat, source: Source) -> Rendered:
        if isinstance(content, Chat):
            return self._chat(content, source)
        if isinstance(content, Pair):
            return self._pair(content, source)
        if self._options.template in TASKS:
            return self._task(content)
        if not self._format:
            return _joined([(content.values[0], True, "text", content.fields[0])], "plain text")
        values = list(content.values)
        pieces: list[Piece] = []
        for fixed, field in self._format:
            pieces.append(fixed)
            if field:
                value = values.pop(0)
                pieces.append(
                    (value, self._all or not values, "user" if values else "assistant", field)
                )
        return _joined(pieces, "the given format")

    def _task(self, content: Texts) -> Rendered:
        """The inputs are targets too: the thesis measures whole records, and a label is a word."""
        name = self._options.template
        task = TASKS[name]
        pieces: list[Piece] = []
        for heading, value in zip(task.headings, content.values, strict=False):
            pieces += [f"{heading}: ", (value, True, "user", content.fields[0]), "\n"]
        if self._options.instruction and task.instruction:
            pieces.append(task.instruction + "\n")
        return _joined(
            [*pieces, "Answer: ", (content.values[-1], True, "assistant", content.fields[-1])], name
        )

    def _choose_chat_template(self) -> tuple[str, str | None]:
        template = self._options.template
        if is_template_file(template):
            path = Path(template)
            try:
                return f"chat template {path.name}", path.read_text(detect_encoding(path))
            except (OSError, UnicodeError):
                raise InputError(f"{path}: cannot be read as text. Check the file.") from None
        if template in _CHAT_TEMPLATES:
            return template, _CHAT_TEMPLATES[template]
        if template == "plain":
            return "roles", _CHAT_TEMPLATES["roles"]
        if getattr(self._tokenizer, "chat_template", None):
            return "the tokenizer's chat template", None
        if template == "chat":
            raise InputError(
                "The tokenizer has no chat template. Give --template the Jinja file that "
                "training used, or chatml or roles."
            )
        return "roles (a fallback: the tokenizer has no chat template)", _CHAT_TEMPLATES["roles"]

    def _pair(self, pair: Pair, source: Source) -> Rendered:
        template = self._options.template
        answer = (pair.answer, True, "assistant", pair.fields[-1])
        context = (pair.context, self._all, "user", pair.fields[1])
        pieces: list[Piece]
        if not self._options.instruction:
            pieces = [context, "\n"] if pair.context else []
            return _joined([*pieces, answer], "without the instruction")
        if template == "alpaca" or (template == "auto" and pair.is_alpaca):
            pieces = [_ALPACA.format(_ALPACA_CONTEXT if pair.context else "")]
            pieces.append((pair.prompt, self._all, "user", pair.fields[0]))
            if pair.context:
                pieces += ["\n\n### Input:\n", context]
            pieces += ["\n\n### Response:\n", answer]
            return _joined(pieces, "alpaca")
        prompt = "\n".join(filter(None, (pair.prompt, pair.context)))
        if template in ("auto", "plain"):
            gap = "\n" if pair.is_alpaca else ""
            pieces = [(prompt, self._all, "user", pair.fields[0]), gap, answer]
            return _joined(pieces, "prompt, then completion")
        turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": pair.answer}]
        return self._chat(Chat(turns, None, pair.fields, 1), source)

    def _chat(self, chat: Chat, source: Source) -> Rendered:
        turns, first_answer = chat.messages, chat.first_answer
        if turns and turns[0]["role"] == "system" and not self._options.instruction:
            turns, first_answer = turns[1:], first_answer - 1
        text = self._apply(turns, chat.tools, source) if turns else ""
        tested = [
            index
            for index, turn in enumerate(turns)
            if (turn["content"].strip() or "tool_calls" in turn)
        ]
        found = turn_spans(text, turns, tested, lambda some: self._apply(some, chat.tools, source))
        placed, taught = [], []
        for at, span in zip(tested, found, strict=True):
            role = "system" if turns[at]["role"] == "developer" else turns[at]["role"]
            if span.size:
                placed.append(Turn(span, role, chat.fields[-1 if at >= first_answer else 0]))
            if self._all or (role == "assistant" and at >= first_answer):
                taught.append(span)
        spans = [span for span in taught if span.size]
        is_bare = self._chat_template == _CHAT_TEMPLATES["roles"]
        return Rendered(text, spans, placed, self._chat_name, not is_bare, len(taught) - len(spans))

    def _apply(self, turns: list[Message], tools: list[Any] | None, source: Source) -> str:
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    turns, tools=tools, chat_template=self._chat_template, tokenize=False
                )
            )
        except Exception as error:
            # The template's own wording is safe to show; anything else may quote the record.
            wording = str(self._chat_template or self._tokenizer.chat_template)
            cause = str(error) if str(error) and str(error) in wording else type(error).__name__
            raise InputError(
                f"{source}: the chat template failed on this record ({cause}). "
                "Repair the record, or give the --template that training used."
            ) from None


def _joined(pieces: list[Piece], template: str) -> Rendered:
    spans, turns, text = [], [], ""
    for piece in pieces:
        value = piece if isinstance(piece, str) else piece[0]
        if value and not isinstance(piece, str):
            turns.append(Turn(Span(len(text), len(text) + len(value)), *piece[2:]))
            spans += [turns[-1].span] * piece[1]
        text += value
    return Rendered(text, spans, turns, template)
