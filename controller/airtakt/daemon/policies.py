"""Resolves a site's active policy: the configured one, under a stack of run-time overrides."""

import re
from functools import cache

import structlog

from airtakt.core.errors import InputError
from airtakt.core.inventory import check_name
from airtakt.daemon.storage.store import PolicyOverride, Store
from airtakt.policy.base import Policy
from airtakt.policy.catalog import load_policy
from airtakt.policy.onnx import OnnxPolicy

log = structlog.get_logger()


_load_cached_policy = cache(load_policy)


def load_configured_policy(spec: str) -> Policy | None:
    """Load the policy `spec`, or return None if it is empty. Raises `InputError` if it is invalid.

    Sites share ONNX models, which are stateless. Other policies may have state, so each is loaded anew.
    """
    return (_load_cached_policy if spec.endswith(".onnx") else load_policy)(spec) if spec else None


def load_override(override: PolicyOverride) -> Policy:
    """Validate and load a policy that a client sent. Raises `InputError` if it is invalid."""
    check_name("a policy's name", override.name)
    if override.model:
        return OnnxPolicy(override.model, override.name)
    if not re.fullmatch(
        r"[a-z-]+(:[0-9]{1,6})?", override.name
    ):  # A client must not name the daemon's files.
        raise InputError(f"{override.name!r} is not the name of a bundled policy; send the model itself")
    return load_policy(override.name)


def get_policy_version(policy: Policy | None) -> str:
    """Return the version of an ONNX policy, or an empty string for any other."""
    return policy.version if isinstance(policy, OnnxPolicy) else ""


class PolicySlot:
    """The served or the shadow policy. Overrides persist until the config names another policy."""

    def __init__(self, store: Store, site: str, spec: str, *, shadow: bool) -> None:
        self._store, self._site, self._shadow = store, site, shadow
        self._configured = load_configured_policy(spec)
        self._replaces = f"{spec} {get_policy_version(self._configured)}" if spec.endswith(".onnx") else spec
        self._rollback_part = "shadow_rollback" if shadow else "rollback"
        try:
            self.policy = self._load_active_policy(self._read_overrides(1))
        except InputError as error:
            log.error(
                "policy override failed to load; using the configured policy", site=site, cause=str(error)
            )
            self.policy = self._configured

    def delete_outdated_overrides(self) -> None:
        """Delete the overrides made under a different configured policy."""
        self._store.delete_outdated_overrides(self._site, self._shadow, self._replaces)

    def install_override(self, override: PolicyOverride, policy: Policy) -> None:
        """Store `override` and activate `policy`, which was loaded from it. Raises `StoreError`."""
        if self._read_overrides(1) != [override]:
            self._store.push_override(self._site, self._shadow, self._replaces, override)
        self.policy = policy

    def roll_back(self, request_id: str) -> None:
        """Undo the newest override, once for each `request_id`. Raises `InputError` if there is none."""
        if request_id and request_id.encode() == self._store.read_part(self._site, self._rollback_part):
            return
        overrides = self._read_overrides(2)
        if not overrides:
            raise InputError("there is no swap to roll back: the configured policy is active")
        previous_policy = self._load_active_policy(overrides[1:])
        self._store.pop_override(self._site, self._shadow, {self._rollback_part: request_id.encode()})
        self.policy = previous_policy

    def _read_overrides(self, count: int) -> list[PolicyOverride]:
        return self._store.read_overrides(self._site, self._shadow, self._replaces, count)

    def _load_active_policy(self, overrides: list[PolicyOverride]) -> Policy | None:
        return load_override(overrides[0]) if overrides else self._configured
