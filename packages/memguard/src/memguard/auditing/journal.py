"""Until test_parsers.py imports this from where it now stands."""

from memguard.auditing.scanning import Journal as Journal
