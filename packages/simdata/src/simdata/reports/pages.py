"""Self-contained HTML pages."""

import base64
from pathlib import Path
from typing import Any

from simdata import files
from simdata.version import __version__


def write_page(path: Path, template: str, **values: Any) -> None:
    import jinja2

    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("simdata.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters.update(number="{:,}".format, data_url=_data_url)
    page = pages.get_template(template).render(values)
    files.write_bytes(path, page.encode(errors="backslashreplace"))


def write_results(path: Path, results: dict[str, Any]) -> None:
    header = {"format_version": files.FORMAT_VERSION, "versions": {"simdata": __version__}}
    files.write_json(path, header | results)


def _data_url(data: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
