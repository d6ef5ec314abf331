"""Migration of version 1 checkpoints, which identify their settings by a hash of a Python `repr`."""

from dataclasses import replace
from enum import Enum
from hashlib import sha256
from typing import Any

from airtakt.core.features.observation import Schema
from airtakt.core.features.set_state import SET_SCHEMA
from airtakt_twin.scenario.devices import LearnerGroup, MeasuredLink, UrllcGroup
from airtakt_twin.scenario.network import Carrier, Cells, Hall, Mac, Phy, Service, Services, UrllcService
from airtakt_twin.scenario.reports import ReportSettings
from airtakt_twin.scenario.scenario import Scenario, Training
from airtakt_twin.scenario.sensors import SensorSettings
from airtakt_twin.sim.convergence import FederatedAveraging, NonConvex, StronglyConvex
from airtakt_twin.train.agent_config import AGENT_CONFIGS, AgentConfig
from airtakt_twin.train.job_settings import JobSettings, export_settings, get_fields
from airtakt_twin.train.sac import SacSettings

_LAYOUTS: dict[type, tuple[str, str]] = {
    Scenario: (
        "Scenario",
        "version name layout random_hall hall cells carrier phy mac services urllc learners training "
        "reports sensors",
    ),
    Hall: ("Hall", "length_m width_m height_m clutter clutter_density clutter_size_m clutter_height_m"),
    Cells: ("Cells", "count positions_m height_m power_w noise_figure_db"),
    Carrier: ("Carrier", "frequency_ghz bandwidth_mhz subcarrier_spacing_khz tdd_pattern urllc_slice"),
    Phy: (
        "Phy",
        "antennas receiver_loss_db data_symbols pilots_per_prb cqi_period_s cqi_delay_s p0_dbm alpha",
    ),
    Mac: (
        "Mac",
        "start_points harq_round_trip_slots decode_slots uplink_grant_slots grants_per_slot "
        "fairness_window_s header_bytes reassembly_s rlc_attempts reestablishment_s transport_delay_s",
    ),
    Services: ("Services", "urllc learning"),
    UrllcService: (
        "UrllcService",
        "mcs_table max_rank target_bler outer_loop_step_db outer_loop_limit_db uplink_attempts "
        "downlink_attempts",
    ),
    Service: (
        "Service",
        "mcs_table max_rank target_bler outer_loop_step_db outer_loop_limit_db uplink_attempts "
        "downlink_attempts",
    ),
    UrllcGroup: (
        "UrllcGroup",
        "count names positions_m placement height_m speed_m_per_s track_m power_w noise_figure_db "
        "extra_loss_db links period_s phases uplink_bytes downlink_bytes uplink_delay_bound_s "
        "downlink_delay_bound_s discard_after_s survival_time_s availability sensitivity",
    ),
    MeasuredLink: ("Link", "losses_db uplink_loss_db uplink_prbs"),
    LearnerGroup: (
        "LearnerGroup",
        "count names positions_m placement height_m speed_m_per_s track_m power_w noise_figure_db "
        "extra_loss_db links compute_s compute_spread compute_jitter straggler_probability "
        "straggler_factor absent_probability bit_widths",
    ),
    Training: ("Training", "min_updates model_bytes timeout_s aggregation_s"),
    ReportSettings: ("Reports", "grade period_s missing drop_probability stale_probability unreported_share"),
    SensorSettings: (
        "SensorSettings",
        "count bandwidth_hz distance_m carrier_hz rice_factor_lin arrivals mean_gap_s jitter hurst rule "
        "objective estimator packet_bits noise_dbm_per_hz max_power_w queue_limit_s violation_probability "
        "age_exponent age_cost_limit v_per_mw",
    ),
    StronglyConvex: ("StronglyConvex", "epsilon distance noise base"),
    NonConvex: ("NonConvex", "epsilon distance noise"),
    FederatedAveraging: ("FederatedAveraging", "epsilon local_steps gradient noise scale"),
    SacSettings: (
        "SacSettings",
        "discount batch_size replay_size hidden priority_alpha priority_beta learning_rate target_rate "
        "initial_temperature entropy_per_action entropy_drop final_rate temperature_rate critic_decay "
        "part_weights run_length shared_error_share",
    ),
    AgentConfig: (
        "dict",
        "schema sac rounds episode_rounds episodes_per_step updates_per_round critic_lead validations "
        "validation_episodes validation_rounds",
    ),
}
"""The class name and ordered field names that version 1 hashed for each type. The strings must not change."""

_SET_CONFIG_DEFAULTS = {
    "schema": SET_SCHEMA,
    "episode_rounds": 12,
    "episodes_per_step": 24,
    "updates_per_round": 0.55,
    "validation_rounds": 16,
}
_SET_SAC_DEFAULTS = {
    "batch_size": 64,
    "initial_temperature": 1e-4,
    "entropy_per_action": -2.0,
    "actor_rate_share": 1.0,
    "cost_limit": None,
}
"""The set network's defaults in version 1, where they differ from today's."""


def migrate_state(state: dict[str, Any], settings: JobSettings) -> dict[str, Any]:
    """Convert `state` to version 2. Its "settings" are `None` unless `settings` match the hash."""
    hashed_values = (
        settings.scenario,
        _get_version_1_config(settings.agent_config),
        settings.rounds,
        settings.seed,
        settings.start_version,
        settings.recorded_rewards,
        settings.convergence,
    )
    is_match = sha256(_format_value(hashed_values).encode()).hexdigest() == state["identity"]
    step, update_count, round_count = state["counts"]
    return state | {
        "settings": export_settings(settings) if is_match else None,
        "step": step,
        "update_count": update_count,
        "round_count": round_count,
    }


def _get_version_1_config(config: AgentConfig) -> AgentConfig:
    """Return the configuration that the command for `config` gave in version 1."""
    current = AGENT_CONFIGS["set"]
    if config.schema is not current.schema:
        return config

    def revert_defaults(settings: Any, defaults: Any, old_defaults: dict[str, Any]) -> Any:
        names = [name for name in old_defaults if getattr(settings, name) == getattr(defaults, name)]
        return replace(settings, **{name: old_defaults[name] for name in names})

    sac = revert_defaults(config.sac, current.sac, _SET_SAC_DEFAULTS)
    reverted: AgentConfig = revert_defaults(config, current, _SET_CONFIG_DEFAULTS)
    return replace(reverted, sac=sac)


def _format_value(value: Any, field_name: str = "") -> str:
    """Return the version 1 `repr`. A later field is included only if it differs from its default."""
    if isinstance(value, Schema):
        return repr(value.fingerprint)
    if (named_fields := get_fields(value)) is not None:
        class_name, layout = next(
            (item for kind, item in _LAYOUTS.items() if isinstance(value, kind)), ("", "")
        )
        names = layout.split()
        names += [
            name for name, (item, default) in named_fields.items() if name not in names and item != default
        ]
        items = {name: named_fields[name][0] for name in names}
        if class_name == "dict":
            return _format_value(items)
        arguments = ", ".join(f"{name}={_format_value(item, name)}" for name, item in items.items())
        return f"{class_name}({arguments})"
    if isinstance(value, Enum):  # Each enum class of version 1 was named after its field.
        return f"<{field_name.title()}.{value.name}: {value.value!r}>"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {_format_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, tuple):
        return f"({', '.join(map(_format_value, value))}{',' if len(value) == 1 else ''})"
    return repr(value)
