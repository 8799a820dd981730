"""Made-up clinic notes. Names are random syllables and every number is drawn by chance."""

import random

_SYLLABLES = [
    "ba",
    "del",
    "fi",
    "gor",
    "han",
    "ish",
    "jo",
    "kel",
    "lum",
    "mar",
    "nev",
    "os",
    "pra",
    "quin",
    "ros",
    "sul",
    "tam",
    "ul",
    "vor",
    "wen",
]
_COMPLAINTS = [
    "a dry cough",
    "chest pain",
    "migraines",
    "a swollen knee",
    "poor sleep",
    "dizziness",
    "a skin rash",
    "back pain",
    "blurred vision",
    "panic attacks",
]
_DRUGS = [
    "ibuprofen",
    "metformin",
    "sertraline",
    "amoxicillin",
    "prednisone",
    "warfarin",
    "insulin",
]
_MONTHS = [
    "January",
    "February",
    "March",
    "April",
    "May",
    "June",
    "July",
    "August",
    "September",
    "October",
    "November",
]


def clinic_notes(count: int, rng: random.Random) -> list[str]:
    def name() -> str:
        return "".join(rng.sample(_SYLLABLES, 2)).capitalize()

    return [
        f"Patient {name()} {name()}, born {rng.randint(1, 28)} {rng.choice(_MONTHS)} "
        f"{rng.randint(1935, 2004)}, file {rng.randint(100, 499)}-{rng.randint(100, 499)}, "
        f"reports {rng.choice(_COMPLAINTS)} for {rng.randint(2, 30)} days. "
        f"Takes {rng.choice(_DRUGS)}. Lives at {rng.randint(1, 200)} {name()} Road, "
        f"door code {rng.randint(10, 99)} {rng.randint(10, 99)}."
        for _ in range(count)
    ]
