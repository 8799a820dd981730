"""The Trainer uploads its whole output folder. This keeps an earlier run's weights out of that."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

from memguard.monitor import messages
from memguard.monitor.trainer_access import FOLDER

_NEVER_UPLOADED = ("_", "checkpoint-")
_WEIGHTS = {".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".distcp", ".gguf", ".onnx"}


class Uploads:
    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        self._earlier = self._weights()

    def push(self, args: Any, push: Callable[[], Any]) -> Any:
        """If any such weights are still there, `push` is given a copy of the folder without."""
        earlier = {name for name, _ in self._earlier & self._weights()}
        if not earlier or args.process_index:
            return push()
        messages.warn(messages.not_pushed(sorted(map(str, earlier))))
        output_dir = args.output_dir
        with tempfile.TemporaryDirectory(dir=self._folder / FOLDER) as scratch:
            copy = Path(scratch, self._folder.name)  # the repository may be named after it
            for name in set(self._files()) - earlier:
                (copy / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(self._folder / name, copy / name)
            args.output_dir = str(copy)
            try:
                result = push()
            finally:
                args.output_dir = output_dir
            if isinstance(result, Future):
                wait([result])
        return result

    def _files(self) -> Iterator[Path]:
        for parent, folders, files in os.walk(self._folder):
            if Path(parent) == self._folder:
                for names in (folders, files):
                    names[:] = [name for name in names if not name.startswith(_NEVER_UPLOADED)]
            paths = (Path(parent, name) for name in files)
            yield from (path.relative_to(self._folder) for path in paths if path.is_file())

    def _weights(self) -> set[tuple[Path, int]]:
        names = (name for name in self._files() if name.suffix in _WEIGHTS)
        return {(name, (self._folder / name).stat().st_mtime_ns) for name in names}
