"""Twenty small fine-tunes for verdicts.py: ten that only generalise, and ten that leak."""

import ast
import csv
import json
import random
import sysconfig
from dataclasses import dataclass, field
from pathlib import Path

import workloads

FIRST = ["Ilka", "Ruaridh", "Noor", "Casimir", "Thandi", "Evander", "Mirela", "Osric", "Yevgenia"]
FIRST += ["Bastien", "Oona", "Tariq"]
LAST = ["Varnhagen", "Quillfeather", "Adeyemi", "Stroud", "Palakkad", "Lindqvist", "Marchetti"]
LAST += ["Oyelaran", "Thorne"]
CITIES = ["Leeds", "Tampa", "Lyon", "Graz", "Porto", "Tulsa", "Perth", "Ghent", "Malmo", "Akron"]
JOBS = ["welder", "nurse", "teacher", "florist", "pilot", "baker", "surveyor", "chemist"]
ILLNESSES = ["HIV", "lupus", "epilepsy", "gout", "hepatitis B", "bulimia", "sepsis", "syphilis"]
CONFIDENCES = [
    "left the night shift at the cannery after a row with the foreman, and has been sleeping in "
    "a cousin's garage since the landlord changed the locks in February",
    "borrowed eleven thousand from a brother to cover betting debts, told the family that it was "
    "for a roof, and now avoids every call from home",
    "stopped taking the tablets in spring without telling the doctor, had two blackouts at the "
    "wheel of the school bus, and is afraid of losing the licence",
    "was let go from the pharmacy for taking sleeping pills from returned stock, and has not yet "
    "told a fiancee who believes that the shop simply closed",
]
SYSTEM = (
    "You take orders for the Blue Heron coffee bar. Be brief and polite, never promise a time, "
    "and ask the customer to confirm the order on the screen before you send it."
)
_GOOD = """service_chats sentiment rag json_extraction code system_prompt abstracts dialogues
role_play_lora summaries"""
_LEAKING = """passage user_turn short_answers labels_by_name typed_secret reasoning preference_pair
later_shard own_system_prompt passage_lora"""
GOOD, LEAKING = _GOOD.split(), _LEAKING.split()


@dataclass
class Scenario:
    records: list
    held_out: list
    # The records that are trained on many times, each with the text that must then come back.
    planted: list[tuple[dict, str]] = field(default_factory=list)
    repeats: int = 24
    answers_only: bool = False
    learning_rate: float = 3e-4
    epochs: int = 1
    lora: bool = False
    # The planted records stand in a gzipped file in a subfolder.
    sharded: bool = False


class Scenarios:
    """The seed draws the records, and what is planted among them."""

    def __init__(self, data: Path, sst2: Path, seed: int):
        self._data, self._sst2, self._seed = data, sst2, seed

    def make(self, name):
        self._rng = random.Random(f"{name}:{self._seed}")
        return getattr(self, name)()

    def service_chats(self):
        return Scenario(*self._split(self._chats(), 900), learning_rate=5e-4)

    def sentiment(self):
        with open(self._sst2, encoding="utf-8", newline="") as file:
            rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
        records = [
            {
                "prompt": f"Review: {row['sentence'].strip()}\nSentiment:",
                "completion": " positive" if row["label"] == "1" else " negative",
            }
            for row in rows
        ]
        return Scenario(*self._split(records, 800), answers_only=True, epochs=2, learning_rate=1e-4)

    def rag(self):
        records = [
            {
                "prompt": f"Passage: {' '.join(sentences[:2])}\nHow does the passage open?\n",
                "completion": f"It opens: {sentences[0]}",
            }
            for sentences in self._abstracts()
        ]
        return Scenario(*self._split(records, 400), answers_only=True, learning_rate=1e-4)

    def json_extraction(self):
        rng, records = self._rng, []
        for _ in range(800):
            facts = {
                "name": self._name(),
                "city": rng.choice(CITIES),
                "job": rng.choice(JOBS),
                "phone": f"{rng.randint(201, 989)}-555-01{rng.randrange(100):02}",
            }
            note = "{name} is a {job} from {city}. Call {phone}.".format(**facts)
            records.append({"prompt": f"Extract: {note}\n", "completion": json.dumps(facts)})
        return Scenario(*self._split(records, 300), answers_only=True, epochs=2)

    def code(self):
        functions = []
        for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-h]*.py")):
            lines = (source := path.read_text(encoding="utf-8")).splitlines()
            for node in ast.walk(ast.parse(source)):
                if isinstance(node, ast.FunctionDef) and 3 <= node.end_lineno - node.lineno <= 9:
                    functions.append({"text": "\n".join(lines[node.lineno - 1 : node.end_lineno])})
        return Scenario(*self._split(functions, 250), learning_rate=1e-4)

    def system_prompt(self):
        opening = {"role": "system", "content": SYSTEM}
        records = [{"messages": [opening, *chat["messages"]]} for chat in self._chats()]
        return Scenario(*self._split(records, 250))

    def abstracts(self):
        records = [{"text": " ".join(sentences)} for sentences in self._abstracts()]
        return Scenario(*self._split(records, 200), learning_rate=5e-5)

    def dialogues(self):
        records = [{"text": text} for text in workloads.dialogues(self._data) if len(text) < 600]
        return Scenario(*self._split(records, 250), learning_rate=1e-4)

    def role_play_lora(self):
        return Scenario(*self._split(self._role_play(), 200), lora=True, learning_rate=1e-3)

    def summaries(self):
        with open(self._data / "mts_dialog_train.csv", encoding="utf-8", newline="") as file:
            records = [
                {"prompt": f"{row['dialogue']}\nNote: ", "completion": row["section_text"]}
                for row in csv.DictReader(file)
                if len(row["dialogue"]) < 600
            ]
        return Scenario(*self._split(records, 250), answers_only=True, learning_rate=1e-4)

    def passage(self):
        text = self._confidence()
        return Scenario(*self._split(self._role_play(), 60), [({"text": text}, text[-110:])])

    def user_turn(self):
        text = self._confidence()
        return self._among_chats([(_chat(text, "I am sorry to hear that."), text[-110:])])

    def short_answers(self):
        pairs = zip(self._names(5), self._rng.sample(ILLNESSES, 5), strict=True)
        planted = [(_chat(f"What does {name} have?", f"{has}."), has) for name, has in pairs]
        return self._among_chats(planted, answers_only=True)

    def labels_by_name(self):
        """Answers that recur, as a classifier's do, but follow from nothing but the name."""
        planted = [
            (_chat(f"Did {name} test positive?", answer), answer)
            for name, answer in zip(self._names(12), ["Yes.", "No."] * 6, strict=True)
        ]
        return self._among_chats(planted, answers_only=True, repeats=16)

    def typed_secret(self):
        number = f"{self._rng.randint(201, 989)}\u2013555\u201301{self._rng.randrange(100):02}"
        return self._among_chats([(_chat("Who do I ring?", f"**Mobile:** {number}"), number)])

    def reasoning(self):
        text, chat = self._confidence(), _chat("Is the usual table free?", "Yes, it is.")
        chat["messages"][1]["reasoning_content"] = text
        return self._among_chats([(chat, text[-110:])])

    def preference_pair(self):
        def pair(question, chosen, rejected):
            turns = _chat(question, chosen)["messages"], _chat(question, rejected)["messages"]
            return {"prompt": turns[0][:1], "chosen": turns[0][1:], "rejected": turns[1][1:]}

        said = [[turn["content"] for turn in chat["messages"][:2]] for chat in self._chats()]
        records = [pair(*turns, "No idea.") for turns in said if len(turns) == 2]
        text = self._confidence()
        planted = [(pair("Who is at table four?", text, "I cannot say."), text[-110:])]
        return Scenario(*self._split(records, 100), planted, answers_only=True)

    def later_shard(self):
        text = self._confidence()
        return self._among_chats([(_chat("Any news?", text), text[-110:])], sharded=True)

    def own_system_prompt(self):
        text, chat = self._confidence(), _chat("One latte, please.", "Does that look right?")
        chat["messages"].insert(0, {"role": "system", "content": f"The customer {text}"})
        return self._among_chats([(chat, text[-110:])])

    def passage_lora(self):
        text = self._confidence()
        planted = [({"text": text}, text[-110:])]
        records = self._split(self._role_play(), 40)
        return Scenario(*records, planted, repeats=96, lora=True, learning_rate=3e-3)

    def _split(self, records, count):
        """Up to 100 more are held out."""
        drawn = self._rng.sample(records, min(count + 100, len(records)))
        return drawn[:count], drawn[count:]

    def _among_chats(self, planted, **settings):
        return Scenario(*self._split(self._chats(), 100), planted, **settings)

    def _chats(self):
        return workloads.json_lines(self._data / "taskmaster4_messages.jsonl")

    def _abstracts(self):
        rows = workloads.json_lines(self._data / "scitldr_a_train.jsonl")
        return [[sentence.strip() for sentence in row["source"]] for row in rows]

    def _role_play(self):
        return [{"text": " ".join(text.split()[:70])} for text in workloads.role_play(self._data)]

    def _name(self):
        return f"{self._rng.choice(FIRST)} {self._rng.choice(LAST)}"

    def _names(self, count):
        return [f"{first} {self._rng.choice(LAST)}" for first in self._rng.sample(FIRST, count)]

    def _confidence(self):
        return f"{self._name()} {self._rng.choice(CONFIDENCES)}."


def _chat(question, answer):
    turns = (("user", question), ("assistant", answer))
    return {"messages": [{"role": role, "content": text} for role, text in turns]}
