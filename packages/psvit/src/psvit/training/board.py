"""Logging to TensorBoard.

Not through `SummaryWriter`: on a full disk its thread dies, and the run then waits on it for ever.
"""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from torch import Tensor

from psvit._common import files


@contextlib.contextmanager
def board(folder: Path, first_step: int) -> Iterator[Callable[..., None]]:
    """Yield a function that logs numbers by name at a step, and a picture if given."""
    from tensorboardX import summary
    from tensorboardX.event_file_writer import EventsWriter
    from tensorboardX.proto.event_pb2 import Event, SessionLog

    def log(values: Mapping[str, float], step: int, picture: Tensor | None = None) -> None:
        entries = [summary.scalar(name, value) for name, value in values.items()]
        if picture is not None:
            entries.append(summary.image("rollouts", picture.expand(3, -1, -1).cpu().numpy()))
        with files.writing(folder):
            for entry in entries:
                writer.write_event(Event(wall_time=time.time(), step=step, summary=entry))
            writer.flush()

    with files.writing(folder):
        folder.mkdir(exist_ok=True)
        writer = EventsWriter(str(folder.absolute() / "events"))
        # This hides what a killed run logged after its last checkpoint.
        restart = SessionLog(status=SessionLog.START)
        writer.write_event(Event(wall_time=time.time(), step=first_step, session_log=restart))
    try:
        yield log
    finally:
        with contextlib.suppress(OSError):  # `log` has reported it
            writer.close()
