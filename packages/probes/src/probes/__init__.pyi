from ._common.errors import InputError as InputError
from .api import classify as classify
from .api import compare as compare
from .api import finetune as finetune
from .api import vision as vision
from .demos import demo as demo
from .readers.corpora import inspect as inspect
from .results import Result as Result
from .results import Score as Score
from .results import load_result as load_result
from .saved.probe import Probe as Probe
from .saved.probe import load_probe as load_probe
from .saved.watching import Watch as Watch
from .studies.applying import Applied as Applied
from .studies.trees import Parse as Parse
from .sweeps import sweep as sweep
from .treebanks import ancestors as ancestors
from .treebanks import heads as heads
from .treebanks import parse as parse
from .treebanks import structure as structure
from .using import apply as apply
from .using import steer as steer

__version__: str
