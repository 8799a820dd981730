"""The seven tasks, and finding one in the user's file."""

import importlib.util
import sys
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType

from framecast._common.errors import InputError, unknown
from framecast.codecs.audio import Audio
from framecast.codecs.boxes import Boxes
from framecast.codecs.image import Image
from framecast.codecs.labels import Label, Labels
from framecast.codecs.text import Text
from framecast.codecs.video import Colours, Video
from framecast.tasks.baselines import EveryLabel, GreyInput, QuestionAlone, StillBox
from framecast.tasks.metrics import Colour, MultiLabel, Overlap
from framecast.tasks.task import Task

# Each word is one picture, which large patches learn fastest.
_WORDS = {"patch_size": 32, "batch_size": 64}
# What happens in a scene matters more than where, and filters learn it once for all places.
_EVENTS = {"patch_size": 64, "stem_filters": 24, "stem_frames": 2, "batch_size": 16}
# With many small heads, it learns sooner to match a word to a thing in the scene.
_QUESTIONS = {"patch_size": 64, "stem_filters": 32, "heads": 12, "head_dim": 8}
# The stem shows each patch all that it needs, so a short window spares the prompt's frames.
_REDRAWING = {"global_layers": 1, "space_positions": "rotary", "batch_size": 1, "validations": 2}
_BOXES = _REDRAWING | {"patch_size": 8, "stem_overlap": 4, "heads": 2, "ffn_dim": 256}
_BOXES |= {"context": 2, "learning_rate": 0.015}
# A large patch sums a grey's level with its area, and cannot tell a colour by it.
_COLOURS = _REDRAWING | {"patch_size": 2, "width": 16, "heads": 1, "head_dim": 8, "ffn_dim": 64}
_COLOURS |= {"layout": "LS+LT", "order": "joint", "context": 1, "learning_rate": 0.02}
_BUILT_IN = (
    Task("text-classification", [Text("text")], Label("label"), tiny=_WORDS),
    Task("image-classification", [Image("image")], Label("label")),
    Task("audio-classification", [Audio("audio")], Label("label")),
    Task(
        "video-classification",
        [Video("video")],
        Labels("labels"),
        MultiLabel(),
        EveryLabel(),
        tiny=_EVENTS,
    ),
    Task(
        "video-qa",
        [Video("video", frames=4), Text("question", words=16)],
        Label("answer", is_open=True),
        baseline=QuestionAlone(),
        tiny=_QUESTIONS | {"learning_rate": 3e-3},
    ),
    Task(
        "tracking",
        [Boxes("video", first_only=True)],
        Boxes("video"),
        Overlap(),
        StillBox(),
        tiny=_BOXES,
    ),
    Task(
        "colorization",
        [Colours("video", grey=True)],
        Colours("video"),
        Colour(),
        GreyInput(),
        tiny=_COLOURS,
    ),
)
TASKS: Mapping[str, Task] = MappingProxyType({task.name: task for task in _BUILT_IN})


def find_task(task: str | Path | Task) -> Task:
    """Takes a name, or FILE.py that defines one `Task`."""
    if isinstance(task, Task):
        return task
    if str(task).endswith(".py"):
        return _defined_in(Path(task).expanduser().resolve())
    name = (
        str(task).lower().replace("_", "-").replace("colour", "color").replace("isation", "ization")
    )
    if name not in TASKS:
        raise unknown("task", task, [*TASKS, "or your own FILE.py"])
    return TASKS[name]


def _defined_in(path: Path) -> Task:
    """Through `sys.path`, which worker processes inherit and need to unpickle its codecs."""
    if not path.is_file():
        raise InputError(f"{path}: there is no such file.")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    importlib.invalidate_caches()
    spec = None if "." in path.stem else importlib.util.find_spec(path.stem)
    if spec is None or Path(spec.origin or "").resolve() != path:
        raise InputError(f"{path}: the name {path.stem} is taken or cannot be imported. Rename it.")
    try:
        module = importlib.import_module(path.stem)
    except (SyntaxError, ImportError) as error:
        raise InputError(f"{path}: cannot import it: {error}") from error
    found = [value for value in vars(module).values() if isinstance(value, Task)]
    if len(found) != 1:
        raise InputError(f"{path} defines {len(found)} instances of framecast.Task. Define one.")
    return found[0]
