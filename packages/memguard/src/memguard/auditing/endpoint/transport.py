"""Until test_parsers.py imports this from where it now stands."""

from memguard.auditing.client import BadReplyError as BadReplyError
