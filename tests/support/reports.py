"""Runs CLI commands and parses their HTML reports."""

from base64 import b64decode
from html.parser import HTMLParser
from xml.etree import ElementTree

from typer.testing import CliRunner

from airtakt.cli.main import app


def run_command(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "--workers", "1"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text, self.rows, self.figures = set(), [], "", [], []
        self._in_cell = False
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]
        if tag == "tr":
            self.rows.append([])
        elif tag in ("th", "td"):
            self.rows[-1].append("")
            self._in_cell = True
        elif tag == "img":
            image = ElementTree.fromstring(b64decode(dict(attributes)["src"].partition(",")[2]))
            self.figures.append([each.text for each in image.iterfind(".//{*}text")])

    def handle_endtag(self, tag):
        self._in_cell &= tag not in ("th", "td")

    def handle_data(self, data):
        self.text += data
        if self._in_cell:
            self.rows[-1][-1] += data

    def find_row(self, name):
        return next(row for row in self.rows if row[0] == name)
