import pytest

from airtakt.config.toml import parse_toml, read_toml
from airtakt.core.errors import InputError


def test_bom_and_crlf_are_accepted():
    assert parse_toml("a = 1\r\nb = 'ä'\r\n".encode("utf-8-sig")) == {"a": 1, "b": "ä"}


@pytest.mark.parametrize(
    ("content", "message"),
    [("a = 1".encode("utf-16"), "not UTF-8"), (b"a = ", "not valid TOML"), (b"a = " + b"[" * 5000, "TOML")],
    ids=["utf-16", "syntax", "nesting"],
)
def test_error_names_the_file_and_the_cause(tmp_path, content, message):
    (tmp_path / "bad.toml").write_bytes(content)
    with pytest.raises(InputError, match=rf"bad\.toml: .*{message}"):
        read_toml(tmp_path / "bad.toml")
