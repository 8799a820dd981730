"""Until test_parsers.py imports this from where it now stands."""

from memguard.cli.auditing import memory_limits as memory_limits
