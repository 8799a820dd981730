"""Builds the repository's `common/` into the package, as `_common`."""

from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class IncludeCommon(BuildHookInterface):
    def initialize(self, version, build_data):
        (link,) = Path(self.root).glob("src/*/_common")
        # In a checkout without symlinks, as on Windows, the link is a file that names its target.
        folder = (link.parent / link.read_text() if link.is_file() else link).resolve()
        if version != "editable":
            place = link.relative_to(Path(self.root, "src" if self.target_name == "wheel" else ""))
            build_data["force_include"][str(folder)] = place.as_posix()
        elif link.is_file():
            raise OSError("An editable install needs a checkout with core.symlinks=true.")
