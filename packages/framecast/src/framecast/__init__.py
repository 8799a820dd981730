"""Text, image, audio and video tasks as next-frame prediction."""

import lazy_loader

import psvit
from framecast._common import errors

__version__ = "0.1.0"

# framecast runs on psvit, so one `except` must catch the bad input of both.
errors.InputError = psvit.InputError

# The public names stand in __init__.pyi, and load on first use so that `--help` is quick.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
