from ._common.errors import InputError as InputError
from .results import Result as Result
from .results import Score as Score
from .results import load_result as load_result
from .studies.ancestors import ancestors as ancestors
from .studies.classify import classify as classify
from .studies.compare import compare as compare
from .studies.demo import demo as demo
from .studies.finetune import finetune as finetune
from .studies.heads import heads as heads
from .studies.inspection import inspect as inspect
from .studies.parse import Parse as Parse
from .studies.parse import parse as parse
from .studies.structure import structure as structure
from .studies.sweep import sweep as sweep
from .studies.vision import vision as vision

__version__: str
