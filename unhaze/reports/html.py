"""Building self-contained HTML pages. Every value that is not `Html` is escaped, so file names stay text."""

import base64
import hashlib
import html
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from unhaze import images

_ASSET_DIRECTORY = Path(__file__).with_name("assets")
_VOID_ELEMENTS = ("img", "input", "meta")


class Html(str):
    """Markup that is safe to insert into a page without escaping."""


def build_element(tag: str, /, *children: object, **attributes: object) -> Html:
    """For example `build_element("p", text, class_="note", aria_label=label)`."""
    attribute_text = "".join(
        f' {name.rstrip("_").replace("_", "-")}="{html.escape(str(value))}"'
        for name, value in attributes.items()
    )
    content = "".join(child if isinstance(child, Html) else escape_text(str(child)) for child in children)
    return Html(f"<{tag}{attribute_text}>" + ("" if tag in _VOID_ELEMENTS else f"{content}</{tag}>"))


def escape_text(text: str) -> str:
    return html.escape(text, quote=False)


def build_table(header: Sequence[object], rows: Iterable[Sequence[object]], **attributes: object) -> Html:
    """On a narrow screen, each row becomes a list of cells labelled with `header`."""

    def build_row(cells: Sequence[object]) -> Html:
        pairs = zip(header, cells, strict=True)
        return build_element("tr", *(build_element("td", cell, data_label=label) for label, cell in pairs))

    head = build_element("thead", build_element("tr", *(build_element("th", label) for label in header)))
    table = build_element("table", head, build_element("tbody", *map(build_row, rows)), **attributes)
    return build_element("div", table, class_="table")


def build_image(pixels: np.ndarray, alt: object, longest_side: int = 640) -> Html:
    """Return an `img` with an embedded JPEG thumbnail of (H, W, C) `pixels` of any sample type."""
    thumbnail = images.to_rgb8(images.shrink_to_fit(pixels, longest_side))
    data = base64.b64encode(images.encode_pixels(thumbnail, "jpeg", quality=85)).decode()
    return build_element("img", src=f"data:image/jpeg;base64,{data}", alt=alt)


def build_slider(before: Html, after: Html) -> Html:
    """Overlay two `img` elements, with a divider that the pointer and the arrow keys move."""
    divider = build_element("input", type="range", aria_label="Divider between before and after")
    labels = build_element("span", "before"), build_element("span", "after")
    return build_element("div", before, after, *labels, divider, class_="slider")


def render_page(title: str, *body: object) -> bytes:
    """Return a whole document. Its policy allows only its own script, and no network request."""
    style, script = (
        Html((_ASSET_DIRECTORY / name).read_text("utf-8")) for name in ("report.css", "report.js")
    )
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = (
        f"default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'sha256-{script_hash}'"
    )
    head = build_element(
        "head",
        build_element("meta", charset="utf-8"),
        build_element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        build_element("meta", http_equiv="Content-Security-Policy", content=policy),
        build_element("title", title),
        build_element("style", style),
    )
    content = build_element("body", build_element("h1", title), *body, build_element("script", script))
    return f"<!doctype html>\n{build_element('html', head, content, lang='en')}\n".encode(
        errors="backslashreplace"
    )
