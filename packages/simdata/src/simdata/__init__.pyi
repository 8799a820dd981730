from ._common.errors import InputError as InputError
from .clip import Clip as Clip
from .dynamics.runge_kutta import integrate as integrate
from .ranges import Range as Range
from .rendering.flat import Scene as Scene
from .rendering.painting import Body as Body
from .rendering.painting import Prop as Prop
from .rendering.shapes import Curve as Curve
from .rendering.shapes import Disc as Disc
from .rendering.shapes import Line as Line
from .rendering.shapes import Polygon as Polygon
from .reports.checks import check as check
from .reports.previews import preview as preview
from .simulator import Simulator as Simulator
from .storage.checking import CheckReport as CheckReport
from .storage.dataset import ClipDataset as ClipDataset
from .storage.generating import Generated as Generated
from .storage.generating import generate as generate
from .system import Motion as Motion
from .system import System as System
from .system import Trial as Trial
from .systems.catalogue import SYSTEMS as SYSTEMS

__version__: str
