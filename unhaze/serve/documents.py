"""The HTML documents that the page links to: the API reference and the samples' credits."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from markdown_it import MarkdownIt

from unhaze.reports.html import Html, build_element, build_table, render_page


def render_markdown_page(markdown: str) -> bytes:
    """The first line of `markdown` is its title."""
    title, _, body = markdown.partition("\n")
    return render_page(title.lstrip("# "), _render_markdown(body))


def render_api_reference(schema: Mapping[str, Any]) -> bytes:
    """FastAPI's own documentation pages would load their scripts from a CDN."""
    sections = [
        element
        for path, operations in schema["paths"].items()
        for method, operation in operations.items()
        for element in _build_operation_section(f"{method.upper()} {path}", operation)
    ]
    introduction = _render_markdown(schema["info"]["description"])
    example = build_element(
        "pre", "curl --data-binary @hazy.jpg -o dehazed.jpg 'http://HOST:PORT/v1/dehaze?strength=1.2'"
    )
    link = build_element("p", build_element("a", "The OpenAPI schema", href="../openapi.json"))
    return render_page("unhaze API", example, introduction, link, *sections)


def _render_markdown(markdown: str) -> Html:
    return Html(MarkdownIt("js-default").render(markdown))  # this preset escapes raw HTML


def _build_operation_section(title: str, operation: Mapping[str, Any]) -> Iterator[Html]:
    yield build_element("h2", title)
    yield _render_markdown(operation["description"])
    if parameters := operation.get("parameters"):
        rows = [
            (entry["name"], _describe_values(entry["schema"]), entry.get("description", ""))
            for entry in parameters
        ]
        yield build_table(["Option", "Values", "Meaning"], rows, class_="counts")
    if errors := [
        (status, entry["description"]) for status, entry in operation["responses"].items() if status != "200"
    ]:
        yield build_element("h3", "Errors")
        yield build_table(["Status", "Cause"], errors, class_="counts")


def _describe_values(schema: Mapping[str, Any]) -> str:
    schema = {**schema, **schema.get("anyOf", [{}])[0]}
    text = " | ".join(schema["enum"]) if "enum" in schema else schema.get("type", "")
    for key, label in {"minimum": " from", "maximum": " to", "default": ", by default"}.items():
        if schema.get(key) is not None:
            text += f"{label} {json.dumps(schema[key])}"
    return text
