"""A report as one HTML file, with its pictures inside and no script. All text that it is given stays text."""

import base64
import io
import os
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

from PIL import Image

from ssl_models.core.console import printable
from ssl_models.core.outputs import PAGE_START, check_report
from ssl_models.core.storage import write_atomically

_HEAD = """<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 16px/1.4 system-ui, sans-serif; max-width: 64rem; margin: 2rem auto; padding: 0 1rem; color: #1c1c1c; }
h1, h2, h3, p, figcaption, .track span { overflow-wrap: anywhere; }
h2 { border-top: 1px solid #bbb; padding-top: 1rem; }
h3 { margin-bottom: 0.4rem; }
.row { display: flex; flex-wrap: wrap; gap: 0.5rem 1.5rem; margin: 0.6rem 0; }
figure { margin: 0; max-width: 100%; }
figure img, .absent { max-height: 130px; max-width: 48%; margin-right: 2px; vertical-align: top; }
figure img:only-of-type { max-width: 100%; }
.absent { display: inline-block; box-sizing: border-box; padding: 2rem 1rem; background: #eee; }
figcaption, .track span { font-size: 0.85rem; color: #444; }
figcaption { max-width: 28rem; }
.bar { position: relative; height: 1.3rem; background: #e4e4e4; }
.bar b { position: absolute; height: 100%; min-width: 3px; color: white; font-size: 0.85rem; text-align: center; }
</style>
"""
_COLOURS = ("#0b62a4", "#b4500a", "#1b7a45", "#8a3ea8", "#b02a4a")
_SIDES = 320, 260


class Html(str):
    """Markup that is safe as it is."""


def page_names(names: Sequence[str]) -> list[str]:
    """Return files' names without the folders that they all share. A page is sent on, and must not show those."""
    paths = [Path(os.path.abspath(os.path.expanduser(name))) for name in names]
    shared = os.path.commonpath([path.parent for path in paths]) if paths else os.sep
    if len(Path(shared).parts) > 2:
        return [str(path.relative_to(shared)) for path in paths]
    # What is left of files from places far apart would be nearly their whole paths.
    return [os.path.join(*path.parts[-2:]).lstrip(os.sep) for path in paths]


def _safe(part: str) -> str:
    return part if isinstance(part, Html) else escape(printable(part))


def element(name: str, *parts: str, attributes: str = "") -> Html:
    return Html(f"<{name}{attributes}>{''.join(map(_safe, parts))}</{name}>\n")


def figure(pictures: Iterable[Image.Image | None], caption: str) -> Html:
    """None stands for a file that cannot be read."""
    return element("figure", *map(_picture, pictures), element("figcaption", caption))


def _picture(picture: Image.Image | None) -> Html:
    if picture is None:
        return element("span", "cannot be shown", attributes=' class="absent"')
    content, small = io.BytesIO(), picture.convert("RGB")
    small.thumbnail(_SIDES)
    small.save(content, "JPEG", quality=80)
    return Html(f'<img alt="" src="data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}">')


def row(figures: Iterable[Html]) -> Html:
    return element("div", *figures, attributes=' class="row"')


def timeline(title: str, length: float, spans: Sequence[tuple[float, float]]) -> Html:
    """A bar of `length` seconds, on which the spans are numbered."""
    marks = []
    for at, (start, end) in enumerate(spans):
        left, width = (100 * x / max(length, end, 1e-3) for x in (start, end - start))
        style = f"left: {left:.2f}%; width: {width:.2f}%; background: {_COLOURS[at % len(_COLOURS)]}"
        marks.append(element("b", str(at + 1), attributes=f' style="{style}"'))
    bar = element("div", *marks, attributes=' class="bar"')
    return element("div", element("span", title), bar, attributes=' class="track"')


def write_page(location: str, title: str, parts: Iterable[Html]) -> None:
    check_report(location, "--html")
    text = PAGE_START + _HEAD + element("title", title) + element("body", element("h1", title), *parts) + "</html>\n"
    write_atomically(Path(location).expanduser(), text.encode())
