"""A report as one HTML file that holds its pictures, and has no script and no outside link.

A page is a title and a sequence of parts, each rendered from a template in `templates/`. Jinja escapes every string
that is not `Html` already, so a file's name stays text whatever it contains.
"""

import base64
import io
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jinja2
from markupsafe import Markup
from PIL import Image

from ssl_models.core.console import printable
from ssl_models.core.outputs import check_report
from ssl_models.core.records import PAGE_START
from ssl_models.core.storage import write_atomically

Html = Markup
"""Text that is HTML already, and is not escaped again."""

_THUMBNAIL_SIZE = (320, 260)
_LARGE_PICTURE_SIZE = (1280, 1280)
_JPEG_QUALITY = 80
_SHORTEST_TIMELINE_SECONDS = 1e-3


class Figure(NamedTuple):
    """Pictures side by side, above one caption."""

    pictures: Sequence[Image.Image | None]
    """None stands for a file that cannot be read."""
    caption: str


def write_page(location: str, title: str, parts: Iterable[Html], flag: str = "--html") -> None:
    """Write a page of `parts` to a file, which must be new or an earlier page. Messages call the file `flag`."""
    check_report(location, flag)
    page = _TEMPLATES.get_template("page.html.jinja").render(title=title, parts=parts)
    write_atomically(Path(location).expanduser(), (PAGE_START + page).encode())


def element(tag: Literal["h2", "h3", "p"], text: str) -> Html:
    """Return a heading or a paragraph."""
    return _render("element.html.jinja", tag=tag, text=text)


def figure_row(figures: Iterable[Figure]) -> Html:
    """Return a row of figures, with their pictures embedded as small JPEGs."""
    return _render("figure_row.html.jinja", figures=figures)


def picture(image: Image.Image, caption: str) -> Html:
    """Return one picture, up to as wide as the page, above its caption."""
    content = _jpeg_base64(image, _LARGE_PICTURE_SIZE)
    return _render("picture.html.jinja", media_type="image/jpeg", content=content, caption=caption)


def drawing(svg: bytes, caption: str) -> Html:
    """Return the drawing in an SVG file above its caption."""
    content = Html(base64.b64encode(svg).decode())
    return _render("picture.html.jinja", media_type="image/svg+xml", content=content, caption=caption)


def side_by_side(parts: Iterable[Html]) -> Html:
    """Return parts in columns, which lie one below another on a narrow screen."""
    return _render("side_by_side.html.jinja", parts=parts)


def table(header: Sequence[str], rows: Sequence[Sequence[str]], shades: Sequence[Sequence[float]] = ()) -> Html:
    """Return a table whose rows begin with their names. `shades` in 0..1 colour each row's further cells."""
    return _render("table.html.jinja", header=header, rows=rows, shades=shades)


def timeline(title: str, seconds: float, spans: Sequence[tuple[float, float]]) -> Html:
    """Return a bar for a video of this many `seconds`, with a numbered mark for each (start, end) of `spans`."""
    marks = []
    for start, end in spans:
        bar_seconds = max(seconds, end, _SHORTEST_TIMELINE_SECONDS)
        marks.append({"left": 100 * start / bar_seconds, "width": 100 * (end - start) / bar_seconds})
    return _render("timeline.html.jinja", title=title, marks=marks)


def page_names(names: Sequence[str]) -> list[str]:
    """Return the files' names without the folders that they all share.

    A page may be sent to others, so it must not show where the files lie on this machine.
    """
    paths = [Path(os.path.abspath(os.path.expanduser(name))) for name in names]
    shared_folder = os.path.commonpath([path.parent for path in paths]) if paths else os.sep
    if len(Path(shared_folder).parts) > 2:
        return [str(path.relative_to(shared_folder)) for path in paths]
    # Files from places far apart would keep nearly their whole paths, so each keeps only its last folder.
    return [os.path.join(*path.parts[-2:]).lstrip(os.sep) for path in paths]


def _render(template: str, **values: Any) -> Html:
    return Html(_TEMPLATES.get_template(template).render(values))


def _make_printable(value: Any) -> Any:
    """Spell out the control characters and non-UTF-8 bytes that a file's name may hold."""
    is_plain_text = isinstance(value, str) and not isinstance(value, Html)
    return printable(value) if is_plain_text else value


def _jpeg_base64(image: Image.Image, largest_size: tuple[int, int] = _THUMBNAIL_SIZE) -> Html:
    """Return a JPEG of `image` in base64, whose alphabet needs no escaping."""
    thumbnail = image.convert("RGB")
    thumbnail.thumbnail(largest_size)
    jpeg = io.BytesIO()
    thumbnail.save(jpeg, "JPEG", quality=_JPEG_QUALITY)
    return Html(base64.b64encode(jpeg.getvalue()).decode())


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("ssl_models.core"),
    autoescape=True,
    finalize=_make_printable,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters["thumbnail_base64"] = _jpeg_base64
