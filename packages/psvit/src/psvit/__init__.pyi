from ._common.errors import InputError as InputError
from .data.footage import Footage as Footage
from .evaluation import evaluate as evaluate
from .exporting import export as export
from .inspection import inspect as inspect
from .intervention import intervene as intervene
from .model.config import PSViTConfig as PSViTConfig
from .model.network import PSViT as PSViT
from .model.network import Trace as Trace
from .prediction import predict as predict
from .probing import probe as probe
from .scoring.similarity import psnr as psnr
from .scoring.similarity import ssim as ssim
from .storage import load as load
from .storage import read_run as read_run
from .training.recipe import Recipe as Recipe
from .training.trainer import Run as Run
from .training.trainer import Validation as Validation
from .training.trainer import fit as fit
from .training.video import train as train

__version__: str
