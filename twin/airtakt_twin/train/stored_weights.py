"""Conversion between attribute paths and the weight names in policy files and checkpoints."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer


def map_stored_names(module: nn.Module) -> dict[str, str]:
    """Map each `state_dict` key of `module` to its stored name, using the `STORED_NAMES` of each network."""
    names = {}
    for key in module.state_dict():
        owner, stored_parts = module, []
        for attribute in key.split("."):
            stored_names = getattr(owner, "STORED_NAMES", None)
            stored_parts.append(attribute if stored_names is None else stored_names[attribute])
            owner = getattr(owner, attribute)
        names[key] = ".".join(stored_parts)
    return names


def export_weights(module: nn.Module) -> dict[str, Tensor]:
    """Return a copy of the weights of `module` under their stored names, in parameter order."""
    names = map_stored_names(module)
    return {names[key]: tensor.clone() for key, tensor in module.state_dict().items()}


def restore_weights(module: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Load `weights` by stored name. Raises `RuntimeError` if names or shapes differ from `module`'s."""
    keys = {stored_name: key for key, stored_name in map_stored_names(module).items()}
    module.load_state_dict({keys.get(name, name): tensor for name, tensor in weights.items()})


def extend_weights(weights: Mapping[str, Tensor], module: nn.Module) -> dict[str, Tensor]:
    """Complete `weights` for a `module` with appended inputs, which get zero weights, and added layers."""
    extended = export_weights(module)
    for name, tensor in weights.items():
        added_count = extended.get(name, tensor).shape[-1] - tensor.shape[-1]
        extended[name] = nn.functional.pad(tensor, (0, max(added_count, 0)))
    return extended


def restore_optimizer(
    optimizer: Optimizer, state: dict[str, Any], stored_order: Sequence[str], current_order: Sequence[str]
) -> None:
    """Load `state`, moving each parameter's entry from its index in `stored_order` to `current_order`.

    Parameters beyond `stored_order`, such as the temperature, keep their index.
    """
    indices = {index: current_order.index(name) for index, name in enumerate(stored_order)}
    entries = {indices.get(index, index): entry for index, entry in state["state"].items()}
    optimizer.load_state_dict(state | {"state": entries})
