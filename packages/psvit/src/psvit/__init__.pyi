from ._common.errors import InputError as InputError
from .api import evaluate as evaluate
from .api import inspect as inspect
from .api import intervene as intervene
from .api import probe as probe
from .checkpoint import load as load
from .checkpoint import read_run as read_run
from .config import PSViTConfig as PSViTConfig
from .config import Recipe as Recipe
from .data.videos import Footage as Footage
from .exporting import export as export
from .metrics import psnr as psnr
from .metrics import ssim as ssim
from .model import PSViT as PSViT
from .model import Trace as Trace
from .prediction import predict as predict
from .trainer import Run as Run
from .trainer import Validation as Validation
from .trainer import fit as fit
from .training import train as train

__version__: str
