"""The nine built-in systems: each joins dynamics to a scene."""
