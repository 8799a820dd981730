"""Telling the user what was done to their data. A warning, so that a script shows it too."""

import logging


def note(message: str) -> None:
    logging.getLogger("psvit").warning(message)
