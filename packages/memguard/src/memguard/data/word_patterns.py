"""What a word is, in any script."""

import re
import unicodedata

from memguard.example import UNSPACED

# From here on, a character stands for a token that has no text, because there is no tokenizer.
PRIVATE_USE = 0xF0000
# Each of these is a word by itself.
_SIGNS = f"{UNSPACED}{chr(PRIVATE_USE)}-\U0010ffff"
# Accents typed apart from their letters, and the vowel signs of Indic scripts. `\w` has neither.
_MARKS = "".join(c for c in map(chr, range(0x300, 0x3100)) if unicodedata.category(c)[0] == "M")


def _words_of(letter: str) -> re.Pattern[str]:
    return re.compile(rf"[{_SIGNS}][{_MARKS}]*|{letter}(?:{letter}|[{_MARKS}])*|\d+")


# "MRN4471902" is two words, since a number may name somebody.
WORD = _words_of(rf"[^\W\d_{_SIGNS}]")
# "HbA1c" is one, where words are counted.
WHOLE_WORD = _words_of(rf"[^\W_{_SIGNS}]")
