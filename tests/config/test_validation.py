import pytest
from pydantic import BaseModel, ValidationError

from airtakt.config.validation import format_validation_error


class Account(BaseModel, extra="forbid"):
    port: int


class Document(BaseModel, extra="forbid"):
    accounts: tuple[Account, ...] = ()
    name: str = ""


def format_errors(values, **options):
    with pytest.raises(ValidationError) as raised:
        Document.model_validate(values)
    return format_validation_error(raised.value, **options)


def test_message_names_the_key_path_and_the_value():
    message = format_errors({"accounts": [{"port": 1}, {"port": "http"}]})
    assert message.startswith("accounts[1].port is 'http'; it must be a valid integer")


@pytest.mark.parametrize(
    "values",
    [
        {"token": "secret"},
        {"accounts": [{"token": "secret"}]},
        {"accounts": {"token": "secret"}},
        {"name": {"token": "secret"}},
        {"name": [{"token": "secret"}]},
    ],
)
def test_value_of_an_unknown_key_is_never_included(values):
    assert "secret" not in format_errors(values)


def test_closest_known_key_is_suggested():
    message = format_errors({"nme": 1}, get_known_keys=lambda _: ["accounts", "name"])
    assert message == "nme is not a known key; try name"


def test_error_count_is_limited():
    assert len(format_errors(dict.fromkeys("abcdefg", 1)).splitlines()) == 5
