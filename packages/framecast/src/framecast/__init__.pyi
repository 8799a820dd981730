from ._common.errors import InputError as InputError
from .api import attention as attention
from .api import evaluate as evaluate
from .api import export as export
from .api import predict as predict
from .api import preview as preview
from .codecs import AnswerCodec as AnswerCodec
from .codecs import Codec as Codec
from .codecs.audio import Audio as Audio
from .codecs.image import Image as Image
from .codecs.labels import Label as Label
from .codecs.labels import Labels as Labels
from .codecs.text import Text as Text
from .codecs.video import Video as Video
from .metrics import Judged as Judged
from .metrics import Metrics as Metrics
from .prediction import Answers as Answers
from .tasks import TASKS as TASKS
from .tasks import Baseline as Baseline
from .tasks import Example as Example
from .tasks import Task as Task
from .training import train as train

__version__: str
