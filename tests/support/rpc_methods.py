"""Every RPC declared in proto/, so that tests of all RPCs include new ones automatically."""

from importlib import import_module
from pkgutil import iter_modules
from typing import NamedTuple

from google.protobuf.message_factory import GetMessageClass

from airtakt import v1


class RpcMethod(NamedTuple):
    name: str
    path: str
    request_type: type


SERVICES = [
    service
    for module in iter_modules(v1.__path__)
    if module.name.endswith("_pb2")
    for service in import_module(f"{v1.__name__}.{module.name}").DESCRIPTOR.services_by_name.values()
]
METHODS = [
    RpcMethod(method.name, f"/{service.full_name}/{method.name}", GetMessageClass(method.input_type))
    for service in SERVICES
    for method in service.methods
]
