"""Keys and passwords, as against the code that handles them."""

import re
from collections.abc import Iterator

_FORMS = [
    re.compile(pattern, re.ASCII)
    for pattern in (
        r"-----BEGIN [A-Z ]{0,30}PRIVATE KEY-----\s{0,4}(?P<secret>[\w+/=\s]{16,8000}[\w=])",
        r"(?=[sprwgxhAne])(?<![\w-])(?P<secret>"
        r"(?:[sprw]k[-_]|gh[pousr]_|github_pat_|glpat-|xox[abprs]-|hf_|AIza|npm_)"
        # A random key has a long stretch with a digit or both cases, and a variable's name has not.
        r"(?=[\w-]{0,200}?(?=[A-Za-z]{0,40}\d|[A-Za-z]{0,40}[a-z][A-Z])[A-Za-z\d]{10})[\w-]{16,200}"
        r"|(?:AKIA|ASIA)[A-Z\d]{16}\b"
        r"|eyJ[\w-]{8,2000}+\.[\w-]{8,4000}+\.[\w-]{8,2000})",
    )
]
_IN_URL = re.compile(r"://[^\s:/@]{0,64}:(?P<secret>[^\s@/]{3,128})@")
# Matched against the text in lower case.
_LABELLED = re.compile(
    r"(?:(?P<password>pass(?:word|wd|code|phrase|wort)|pwd|\bpw\b|kennwort|contrasena|mot de passe"
    r"|senha|пароль|密码)"
    r"|secret(?:[ _-]?(?:access[ _-]?)?key)?|token|(?:api|access|private)[ _-]?key|bearer)"
    r"(?:(?: (?:for|of|on)(?: [\w@.'-]{1,40}){1,4}?)?"
    r"(?: (?:is|was|to|ist|lautet|es|est))(?: now)?:? "
    r"|\?\s(?:(?:user|customer):?\s)?(?:it's |it is )?"
    r"|[\"']?\]? ?(?P<sign>:=|=>|: ?\||[:=|-])\s?| )"
    r"(?:(?P<quote>[\"'])(?P<quoted>[^\n\"']{4,200})(?P=quote)"
    r"|(?P<bare>[^\s\"'<|]{3,200}[^\s\"'<>.,;:)|]))"
)
_CODE = re.compile(
    r"[\w.]+[()\[,].*|.*[{}].*|\$[A-Z\d_]+|[%<*\[(/\\-].*|[A-Za-z_]\w*(?:\.[A-Za-z_]\w+)+|.*://.*|\w+=\w.*"
)
_PLACEHOLDER = re.compile(
    r"(?i).*(?:your|example|placeholder|redacted|xxxx|\*\*\*|\.\.\.).*|(?:sha|md|utf-?|base|aes)\d+"
    r"|(?:\w*[_-])?(?:new|old|my)?(?:pass(?:word|wd)?|pwd|secret|token|key)s?\d?(?:_\w+)?"
)
_RANDOM = re.compile(r"(?<![\w+/.-])[A-Za-z\d]{28,200}={0,2}(?![\w@/+=])", re.ASCII)


def credentials(text: str) -> Iterator[tuple[str, int, int]]:
    for form in _FORMS:
        yield from (("key", *found.span("secret")) for found in form.finditer(text))
    for found in _IN_URL.finditer(text):
        if not _PLACEHOLDER.fullmatch(found["secret"]) and found["secret"][0] not in "${<%":
            yield "key", *found.span("secret")
    lower, done = text.lower(), 0
    while label := _LABELLED.search(lower, done):
        start, stop = label.span("quoted" if label["quote"] else "bare")
        is_secret = _is_secret(text[start:stop], label)
        done = stop if is_secret else start
        if is_secret:
            yield "key", start, stop
    for found in _RANDOM.finditer(text):
        # Hashes are hexadecimal. This may be a key, or any other encoded thing.
        has_every_sort = all(re.search(sort, found[0]) for sort in (r"\d.*\d", "[g-z]", "[G-Z]"))
        if has_every_sort and not re.search("[a-z]{7}", found[0]):
            yield "number", *found.span()


def _is_secret(value: str, label: re.Match[str]) -> bool:
    if _PLACEHOLDER.fullmatch(value) or re.search(r"\$?\{\w*\}|^<.*>$|%s", value):
        return False
    is_prose = re.search(r" (?:is|was):? ", label[0])
    if not label["quote"] and not is_prose and _CODE.fullmatch(value):
        return False
    has_digit, has_letter = (bool(re.search(sort, value)) for sort in (r"\d", "[A-Za-z]"))
    if not label["password"]:
        # A language model's tokens and a story's secrets are words, or small numbers.
        is_name = re.fullmatch(
            r"[A-Za-z]+(?:[_-][A-Za-z]+)*[_-]?\d(?:[_-][A-Za-z]+)*|\d+-[a-z]+", value
        )
        return has_digit and has_letter and len(value) > 7 and " " not in value and not is_name
    if label["quote"]:
        return not re.search("(?i)password|[:.] ?$", value) or has_digit
    if label["sign"] == "=" and " =" in label[0] and re.fullmatch(r"[a-z]+(?:_\w+|\d)", value):
        return False
    has_symbol = re.search(r"\w[!@#$%^&*+]+\w|[A-Za-z]{4}[@#$%^&*+]", value)
    return bool(has_symbol or (has_digit and not re.fullmatch(r"\d+-[a-z]+|\d+-\d+", value)))
