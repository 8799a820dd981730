"""Sums and products, whose numbers may have the form of a phone or a card number by chance."""

import re
from collections.abc import Iterator

_NUMBER = r"[-($]{0,3}\d++(?:[.,]\d++)*+[)%]{0,3}"
# A plus with a space before it alone opens a phone number.
_OPERATOR = r"(?: [-+*/x×÷^=] |[-+*/×÷^=])"  # noqa: RUF001
_EXPRESSION = re.compile(rf"(?<![\w.+])(?<!\d,){_NUMBER}(?:{_OPERATOR}{_NUMBER})++", re.ASCII)
# Dashes and slashes alone divide phone numbers too.
_CALCULATES = re.compile(r"[+*x×÷^]|\d\)* ?[-/].*=")  # noqa: RUF001
_PAIR = re.compile(r"(\d{1,20}) ?([-+*x×]) ?(\d{1,20})")  # noqa: RUF001
_IN_WORDS = re.compile(
    r"(?i)\b(?:(?:sum|product|difference|quotient|square|cube) (?:of|is|between)|factorial|equals"
    r"|multipl(?:y|ied)|divided? by|subtract(?:ed)?|divisible)\b|\d (?:plus|minus|times) \d"
)
_PAYMENT = re.compile(r"(?i)card|visa|amex|\bcc\b|pay|paid|charg|bill|debit|credit|refund|[$£€]")
_REACH = 120


def arithmetic(text: str) -> Iterator[tuple[int, int]]:
    """The spans of calculations, and of their results where those stand elsewhere in the text."""
    results = set()
    for found in _EXPRESSION.finditer(text):
        if _CALCULATES.search(found[0][:200]):
            yield found.span()
        if pair := _PAIR.fullmatch(found[0].partition("=")[0].strip()):
            first, second = int(pair[1]), int(pair[3])
            result = {"+": first + second, "-": first - second}.get(pair[2], first * second)
            results.add(str(result))
    if results:
        yield from (found.span() for found in re.finditer(r"\d+", text) if found[0] in results)


def is_in_word_problem(text: str, start: int, stop: int) -> bool:
    """Whether the words around a run of digits speak of a calculation, and not of a payment."""
    near = text[max(start - _REACH, 0) : stop + _REACH]
    return text[start:stop].isdigit() and bool(_IN_WORDS.search(near)) and not _PAYMENT.search(near)
