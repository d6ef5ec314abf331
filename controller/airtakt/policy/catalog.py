"""Policy lookup by name.

A name may have suffixes, as in `sac+floor+bits`, which enable planning stages that a bare policy omits.
`default` is `sac+guard+floor+delta`.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from runpy import run_path

from airtakt.core.errors import InputError
from airtakt.policy.base import Policy
from airtakt.policy.baselines import Balanced, FunctionPolicy, Random, format_user_error
from airtakt.policy.cell_search import CellSearch
from airtakt.policy.fixed_count import FixedCount
from airtakt.policy.onnx import OnnxPolicy
from airtakt.policy.oort import Oort
from airtakt.policy.rules import BARE, Rules

MODELS = Path(__file__).parent / "models"
PAPER_AGENTS = ("paper-sac", "paper-sac-random")
_DEFAULT_RULES = Rules()
_SUFFIXES: dict[str, Callable[[Rules], Rules]] = {
    "guard": lambda rules: replace(rules, guard=True),
    "floor": lambda rules: replace(rules, floor_share=_DEFAULT_RULES.floor_share, over_selection=True),
    "bits": lambda rules: replace(
        rules,
        download_bits=_DEFAULT_RULES.download_bits,
        upload_bits=_DEFAULT_RULES.upload_bits,
        slow_upload_bits=_DEFAULT_RULES.slow_upload_bits,
    ),
    "unchecked": lambda rules: replace(rules, speed_check=False),
    "delta": lambda rules: replace(_SUFFIXES["bits"](rules), delta_noise=_DEFAULT_RULES.delta_noise),
}


@cache
def load_shipped_policy(name: str) -> OnnxPolicy:
    """Load and cache the trained network `name` from the package data."""
    return OnnxPolicy.from_file(MODELS / f"{name}.onnx", name)


def split_spec(spec: str) -> tuple[str, Rules]:
    """Return the policy name and the rules of its suffixes. Raises `InputError` for an unknown suffix."""
    name, separator, suffix = spec.rpartition("+")
    if not separator or spec.endswith((".onnx", ".py")):
        return ("sac", _DEFAULT_RULES) if spec == "default" else (spec, BARE)
    name, rules = split_spec(name)
    if suffix in _SUFFIXES:
        return name, _SUFFIXES[suffix](rules)
    kind, _, value = suffix.partition(":")
    if kind == "pause" and value.replace(".", "", 1).isdecimal():
        return name, replace(rules, min_pause_s=float(value))
    if kind == "bits" and value.isdecimal():
        bits = int(value)
        return name, replace(
            rules, download_bits=bits, upload_bits=bits, slow_upload_bits=bits, delta_noise=0
        )
    raise InputError(
        f"policy {spec!r} has the unknown suffix {suffix!r}; use guard, floor, delta, "
        "unchecked, bits, bits:WIDTH or pause:SECONDS"
    )


def load_policy(name: str, seed: int = 0) -> Policy:
    """Load a policy by name or path, without suffixes. Raises `InputError` if it is unknown or invalid."""
    kind, colon, count = name.partition(":")
    if name in ("sac", "default"):
        return load_shipped_policy("sac")
    if name in PAPER_AGENTS:
        return load_shipped_policy(name)
    if kind in ("sac", "balanced") and count.isdecimal():
        return FixedCount(load_policy(kind), int(count))
    if name == "balanced":
        return Balanced()
    if name == CellSearch.name:
        return CellSearch()
    if kind == "random" and (not colon or count.isdecimal()):
        return Random(int(count) if colon else None, seed)
    if kind == "oort" and (not colon or count.isdecimal()):
        return Oort(int(count) if colon else None, seed)
    if name.endswith((".onnx", ".py")) and not Path(name).is_file():
        raise InputError(f"policy file {name} does not exist; check the path")
    if name.endswith(".onnx"):
        return OnnxPolicy.from_file(Path(name))
    if name.endswith(".py"):
        try:
            scores = run_path(name).get("scores")
        except Exception as error:  # User code can raise any exception.
            raise InputError(f"policy {name} cannot be loaded: {format_user_error(error)}") from error
        if not callable(scores):
            raise InputError(f"{name} defines no function `scores(situation)`; add one")
        return FunctionPolicy(Path(name).name, scores)
    raise InputError(
        f"there is no policy {name!r}; use default, sac[:M], paper-sac, balanced[:M], cell-search, random:M, "
        "oort or the path of an .onnx or .py file; on the twin also slicing:M, search or urllc-only"
    )
