from ._common.errors import InputError as InputError
from .attending import attention as attention
from .codecs.audio import Audio as Audio
from .codecs.base import AnswerCodec as AnswerCodec
from .codecs.base import Codec as Codec
from .codecs.image import Image as Image
from .codecs.labels import Label as Label
from .codecs.labels import Labels as Labels
from .codecs.text import Text as Text
from .codecs.video import Video as Video
from .evaluation import evaluate as evaluate
from .example import Example as Example
from .exporting import export as export
from .prediction import predict as predict
from .previewing import preview as preview
from .tasks.baselines import Baseline as Baseline
from .tasks.catalogue import TASKS as TASKS
from .tasks.metrics import Judged as Judged
from .tasks.metrics import Metrics as Metrics
from .tasks.task import Task as Task
from .training import train as train

__version__: str
