"""Until test_parsers.py imports this from where it now stands."""

from memguard.auditing.client import read_reply as read_reply
