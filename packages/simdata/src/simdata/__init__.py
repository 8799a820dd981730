"""Physics videos with exact ground truth."""

from simdata._common.errors import InputError
from simdata.clip import Clip
from simdata.dynamics.runge_kutta import integrate
from simdata.ranges import Range
from simdata.rendering.flat import Scene
from simdata.rendering.painting import Body, Prop
from simdata.rendering.shapes import Curve, Disc, Line, Polygon
from simdata.reports.checks import check
from simdata.reports.previews import preview
from simdata.simulator import Simulator
from simdata.storage.checking import CheckReport
from simdata.storage.dataset import ClipDataset
from simdata.storage.generating import Generated, generate
from simdata.system import Motion, System, Trial
from simdata.systems.catalogue import SYSTEMS
from simdata.version import __version__

__all__ = [
    "SYSTEMS",
    "Body",
    "CheckReport",
    "Clip",
    "ClipDataset",
    "Curve",
    "Disc",
    "Generated",
    "InputError",
    "Line",
    "Motion",
    "Polygon",
    "Prop",
    "Range",
    "Scene",
    "Simulator",
    "System",
    "Trial",
    "__version__",
    "check",
    "generate",
    "integrate",
    "preview",
]
