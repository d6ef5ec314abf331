"""A page of text, tables and figures in one file, with no scripts and no requests."""

from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from airtakt_twin.report.plot import Plot
from airtakt_twin.scenario import Scenario, to_toml


@dataclass(frozen=True)
class ReportTable:
    """A table.

    A trailing parenthesis, as in `3.1 (2.9 to 3.4)`, is rendered in small type below the value.
    """

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    caption: str = ""


@dataclass(frozen=True)
class Listing:
    """Preformatted text. With a `label`, it is collapsed by default."""

    text: str
    label: str = ""


@dataclass(frozen=True)
class Download:
    """A link that saves the embedded CSV `text`."""

    file_name: str
    text: str


@dataclass(frozen=True)
class ReportSection:
    title: str
    blocks: Sequence[str | ReportTable | Plot | Listing | Download]
    """A string is a paragraph."""


def make_provenance_section(command: str, *scenarios: Scenario) -> ReportSection:
    """Return the section with the version, command and scenarios that reproduce the page."""
    settings = [Listing(to_toml(each), f"The scenario {each.name}, as a TOML file") for each in scenarios]
    return ReportSection(
        "How this page was made", [f"By airtakt {version('airtakt')}:", Listing(command), *settings]
    )


def write_page(path: Path, title: str, lead: str, sections: Sequence[ReportSection]) -> None:
    """Render the page to `path`, escaping all strings. Raises `OSError` if the write fails."""
    environment = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters["svg_base64"] = lambda plot: b64encode(Plot.render_image(plot)).decode()
    environment.filters["text_base64"] = lambda text: b64encode(text.encode(errors="replace")).decode()
    environment.tests["download"] = lambda block: isinstance(block, Download)
    environment.tests["table"] = lambda block: isinstance(block, ReportTable)
    environment.tests["plot"] = lambda block: isinstance(block, Plot)
    page = environment.get_template("page.html").render(title=title, lead=lead, sections=sections)
    path.write_text(page, "utf-8", errors="replace")
