"""HTML reports, each one file that needs no script and no network."""

import base64
from typing import Any

import jinja2

from llm_quant import __version__
from llm_quant.errors import counted


def render(template: str, **values: Any) -> str:
    """Render the template at a path in this package. All values are escaped."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["as_image"] = _as_image
    return environment.get_template(template).render(counted=counted, version=__version__, **values)


def _as_image(svg: str) -> str:
    """Return an SVG's data URL. As an image, its ids and styles cannot clash with the page's."""
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"
