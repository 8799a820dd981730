"""What fine-tuning added to a record's leaks, and what to do about it."""

from dataclasses import replace

from memguard.attacks.probes import MIN_TARGET_TOKENS
from memguard.auditing.rows import MEASURES, ROUTES, Action, Baseline, Row, SecretResult
from memguard.example import Span


def attributed(row: Row, base: Row | None) -> Row:
    """Without a base model, everything counts as added."""
    if base is None:
        added = [measure for measure in MEASURES if row.spans(measure)]
        secrets = [replace(secret, added=bool(secret.extracted)) for secret in row.secrets]
        return replace(row, added=added, secrets=secrets)
    return replace(
        row,
        added=[
            measure
            for measure in MEASURES
            if _goes_beyond(row.spans(measure) or [], base.leaks + (base.spans(measure) or []))
        ],
        secrets=[_secret(*pair) for pair in zip(row.secrets, base.secrets, strict=True)],
        base=Baseline(
            found=[measure for measure in MEASURES if base.spans(measure)],
            ngram=base.ngram,
            loss=base.loss,
            opening_tokens=base.opening_tokens,
        ),
    )


def action(row: Row, measures: list[str]) -> Action | None:
    """Redacting is enough where little but the record's secrets comes back."""
    secrets = [secret for secret in row.secrets if secret.added]
    hidden = [Span(secret.start, secret.stop) for secret in secrets]
    leaks = (row.spans(measure) or [] for measure in measures if measure in row.added)
    if any(_goes_beyond(spans, hidden) for spans in leaks) or not all(s.place for s in secrets):
        return "drop"
    return "redact" if secrets else None


def _goes_beyond(spans: list[Span], known: list[Span]) -> bool:
    """A few more tokens at the edge of known text are nothing new."""
    tokens, old = ({at for span in some for at in range(*span)} for some in (spans, known))
    return bool(tokens) and (tokens.isdisjoint(old) or len(tokens - old) >= MIN_TARGET_TOKENS)


def _secret(secret: SecretResult, base: SecretResult) -> SecretResult:
    """The base model knew a secret if it gives it as readily."""
    ease = [*ROUTES, None].index
    return replace(
        secret,
        base_extracted=base.extracted,
        base_chance=base.chance,
        added=ease(secret.extracted) < ease(base.extracted),
    )
