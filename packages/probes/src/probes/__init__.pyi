from ._common.errors import InputError as InputError
from .api import ancestors as ancestors
from .api import classify as classify
from .api import compare as compare
from .api import finetune as finetune
from .api import heads as heads
from .api import parse as parse
from .api import structure as structure
from .api import vision as vision
from .demos import demo as demo
from .readers.corpora import inspect as inspect
from .results import Result as Result
from .results import Score as Score
from .results import load_result as load_result
from .studies.trees import Parse as Parse
from .sweeps import sweep as sweep

__version__: str
