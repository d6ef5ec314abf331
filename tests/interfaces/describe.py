"""Describe the public interfaces of the installed airtakt as sets of text lines.

`released/*.txt` holds these lines for the latest release. To update the snapshots, run this file with the
Python interpreter of that release, and `buf build --exclude-source-info -o released/proto.binpb` on its tree.
"""

import dataclasses
import enum
import inspect
import pkgutil
from pathlib import Path
from tempfile import TemporaryDirectory

from typer.main import get_command

from airtakt.adapters.settings import SourceSettings
from airtakt.cli.main import app
from airtakt.daemon.config import Config, Inventory
from airtakt_twin.scenario import Scenario

SNAPSHOT_DIRECTORY = Path(__file__).with_name("released")

DOCUMENTED_NAMES = {
    "airtakt.core.inventory": "Device Role Requirement Binding",
    "airtakt.core.rounds": "RoundRequest Plan RoundOutcome",
    "airtakt.core.telemetry": "Telemetry Radio Deliveries Direction",
    "airtakt.core.codec": "encode decode",
    "airtakt.core.selection": "ranked scores_for",
    "airtakt.core.errors": "InputError LimitError",
    "airtakt.core.sensors.allocation": "Samples apply_rule",
    "airtakt.core.sensors.classes": "SensorClass",
    "airtakt.core.sensors.summary": "summarise",
    "airtakt.wire.client": "Client Client.update_inventory Client.report Client.plan_round "
    "Client.finish_round Client.stream",
    "airtakt.wire.async_client": "AsyncClient AsyncClient.update_inventory AsyncClient.devices "
    "AsyncClient.report AsyncClient.plan_round AsyncClient.finish_round AsyncClient.status",
    "airtakt.wire.connection": "Credentials",
    "airtakt.wire.sensor_client": "SensorClient SensorClient.allocate SensorClient.allocate_indexed "
    "SensorClient.exchange_tails SensorClient.power_table",
    "airtakt.adapters.push": "PacketReporter PacketReporter.add",
    "airtakt.adapters.flower.server": "PlannedGrid",
    "airtakt.adapters.flower.client": "PlannedClientApp",
    "airtakt_twin.scenario": "load_scenario",
    "airtakt_twin.sim.factory": "Factory Factory.request Factory.run_round",
    "airtakt_twin.sim.env": "FactoryEnv",
    "airtakt_twin.kernel": "kernel",
}


def describe_commands():
    """Yield each command, option, environment variable, positional argument and required parameter."""
    group = get_command(app)
    for name, command in {"airtakt": group, **group.commands}.items():
        yield name
        arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
        yield from (f"{name} argument {index}" for index in range(len(arguments)))
        required = [
            "argument" if parameter in arguments else parameter.opts[0]
            for parameter in command.params
            if parameter.required
        ]
        yield f"{name} requires: {' '.join(sorted(required)) or 'nothing'}"
        for option in (parameter for parameter in command.params if parameter not in arguments):
            for flag in option.opts + option.secondary_opts:
                yield f"{name} {flag} {'flag' if option.is_flag else 'value'}"
                if option.multiple:
                    yield f"{name} {flag} repeatable"
                if option.envvar:
                    yield f"{name} {flag} ${option.envvar}"


def iter_schema_keys(schema, definitions, path):
    """Yield the dotted path of each key in a JSON schema, and each enumerated value."""
    if reference := schema.get("$ref"):
        schema = definitions[reference.rpartition("/")[2]]
    yield from (f"{path} = {value}" for value in schema.get("enum", ()))
    for key, child in schema.get("properties", {}).items():
        yield f"{path}.{key}"
        yield from iter_schema_keys(child, definitions, f"{path}.{key}")
    for child in (*schema.get("anyOf", ()), *schema.get("oneOf", ()), *schema.get("allOf", ())):
        yield from iter_schema_keys(child, definitions, path)
    for child in (schema.get("items"), schema.get("additionalProperties")):
        if isinstance(child, dict):
            yield from iter_schema_keys(child, definitions, f"{path}.*")


def describe_toml_keys():
    models = {"daemon": Config, "source": SourceSettings, "devices": Inventory, "scenario": Scenario}
    for name, model in models.items():
        schema = model.model_json_schema()
        yield from iter_schema_keys(schema, schema.get("$defs", {}), name)


def describe_signature(name, function):
    """Yield the parameters. Appending an optional parameter only adds a line."""
    parameters = inspect.signature(function).parameters.values()
    variadic_kinds = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    parameters = [parameter for parameter in parameters if parameter.kind not in variadic_kinds]
    for index, parameter in enumerate(parameters):
        if parameter.kind != parameter.KEYWORD_ONLY:
            yield f"{name} position {index}: {parameter.name}"
        if parameter.kind != parameter.POSITIONAL_ONLY:
            yield f"{name} keyword: {parameter.name}"
    required = sorted(parameter.name for parameter in parameters if parameter.default is parameter.empty)
    yield f"{name} requires: {' '.join(required) or 'nothing'}"


def describe_imports():
    for module, names in DOCUMENTED_NAMES.items():
        for name in (f"{module}:{name}" for name in names.split()):
            value = pkgutil.resolve_name(name)
            if isinstance(value, enum.EnumType):
                yield from (f"{name}.{member.name} = {member.value}" for member in value)
            elif inspect.isclass(value) and issubclass(value, Exception):
                yield from (f"{name} is a {base.__name__}" for base in value.__mro__[:-2])
            else:
                yield from describe_signature(name, value)
            if dataclasses.is_dataclass(value):
                yield from (f"{name} field: {field.name}" for field in dataclasses.fields(value))


def write_snapshot(name, lines):
    (SNAPSHOT_DIRECTORY / f"{name}.txt").write_text("".join(f"{line}\n" for line in sorted(set(lines))))


if __name__ == "__main__":
    from describe_outputs import describe_daemon_outputs, describe_twin_outputs

    write_snapshot("commands", describe_commands())
    write_snapshot("toml_keys", describe_toml_keys())
    write_snapshot("imports", describe_imports())
    with TemporaryDirectory() as directory:
        write_snapshot("daemon_outputs", describe_daemon_outputs(Path(directory)))
        write_snapshot("twin_outputs", describe_twin_outputs(Path(directory)))
