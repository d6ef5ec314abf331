"""A trained network in one ONNX file, validated on load and at every inference."""

import json
import os
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np

from airtakt.core.arrays import Floats
from airtakt.core.errors import InputError, LimitError
from airtakt.core.features.extended_set_state import EXTENDED_SET_SCHEMA
from airtakt.core.features.observation import Observation
from airtakt.core.features.paper_state import PAPER_SCHEMA
from airtakt.core.features.set_state import SET_SCHEMA
from airtakt.core.features.situation import Situation
from airtakt.core.reductions import has_all
from airtakt.policy.base import PolicyError, Proposal, make_round_rng

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read at import. Disables the runtime's default usage telemetry.
import onnxruntime

FORMAT_VERSION = 1
METADATA_KEY = "airtakt"
MAX_MODEL_BYTES = 32 << 20
SCHEMAS = {schema.name: schema for schema in (SET_SCHEMA, EXTENDED_SET_SCHEMA, PAPER_SCHEMA)}
INPUTS = ["features", "cell"]
"""Graph input names. With `OUTPUTS`, they are part of the policy file format."""
OUTPUTS = ["mean", "log_std"]


class OnnxPolicy:
    """Maps an `Observation` to the mean and log standard deviation of each score before tanh."""

    needs_radio = True

    def __init__(self, model: bytes, name: str = "sac") -> None:
        """Load a serialized `model`. Raises `InputError` if it is invalid or incompatible."""
        self.model, self.name = model, name
        self.version = sha256(model).hexdigest()[:12]
        self._session = _open_session(model, name)
        self.metadata = _read_metadata(self._session, name)
        """The schema's name, fingerprint and scaling; the scenario, seed and command; the scores."""
        self.schema = SCHEMAS[self.metadata["schema"]]
        self._inputs = {entry.name: entry.shape for entry in self._session.get_inputs()}
        self._validate_inference()

    @classmethod
    def from_file(cls, path: Path, name: str | None = None) -> "OnnxPolicy":
        """Load the model at `path`. Raises `OSError` if unreadable and `InputError` if invalid."""
        with path.open("rb") as file:
            return cls(file.read(MAX_MODEL_BYTES + 1), name or path.name)

    def __reduce__(self) -> tuple[type, tuple[bytes, str]]:
        return OnnxPolicy, (self.model, self.name)

    def propose(self, situation: Situation, *, explore: bool = False) -> Proposal:
        """Return tanh of the mean, plus Gaussian noise if `explore` is set. May raise `PolicyError`."""
        observation = self.schema.observe(situation)
        # The paper's network scores every learner of the inventory, eligible or not.
        is_flat = self.schema is PAPER_SCHEMA
        mean, log_std = self.run(
            observation, len(situation.site.inventory.learners) if is_flat else len(situation)
        )
        if explore:
            mean = mean + np.exp(np.minimum(log_std, 2)) * make_round_rng(situation.request).standard_normal(
                len(mean)
            )
        scores = np.tanh(mean, dtype=float)
        return Proposal(
            scores[situation.learners] if is_flat else scores, observation, is_speed_checked=not is_flat
        )

    def run(self, observation: Observation, learner_count: int | None = None) -> tuple[Floats, Floats]:
        """Return (mean, log_std). Raises `PolicyError` unless both are finite, with one value per learner."""
        if self.schema is PAPER_SCHEMA and self._inputs.get("features") != list(observation.features.shape):
            raise PolicyError(f"{self.name} was trained for another number of devices or cells")
        try:
            available = {"features": observation.features, "cell": observation.cell}
            inputs = {name: available[name] for name in self._inputs}
            mean, log_std = self._session.run(OUTPUTS, inputs)
            is_finite = has_all(np.isfinite(mean)) and has_all(np.isfinite(log_std))
        except Exception as error:  # The runtime's errors share no base class.
            raise PolicyError(f"{self.name} failed to run: {error}") from error
        if not is_finite:
            raise PolicyError(f"{self.name} returned NaN or infinite outputs")
        if np.shape(mean) != np.shape(log_std) or (learner_count and np.shape(mean) != (learner_count,)):
            raise PolicyError(
                f"{self.name} returned outputs of shape {np.shape(mean)} for {learner_count} learners"
            )
        return mean, log_std

    def _validate_inference(self) -> None:
        rng = np.random.default_rng(0)
        try:
            if self.schema is PAPER_SCHEMA:
                width = self._inputs.get("features", [None])[0]
                if not isinstance(width, int) or not 0 < width < MAX_MODEL_BYTES:
                    raise PolicyError(f"{self.name} has no input `features` of fixed length")
                self.run(Observation(rng.standard_normal(width, np.float32), np.zeros(0, int)))
                return
            for count in (1, 7):
                features = rng.standard_normal((count, len(self.schema.columns)), np.float32)
                features[:, self.schema.columns["opening"][0]] = np.arange(count) % 2
                self.run(Observation(features, np.arange(count) // 3), count)
        except PolicyError as error:
            raise InputError(f"{error}; train or export it again") from error


def _open_session(model: bytes, name: str) -> Any:
    if len(model) > MAX_MODEL_BYTES:
        raise LimitError(f"{name} is larger than {MAX_MODEL_BYTES >> 20} MiB, the limit for a policy")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1  # Additional threads only busy-wait.
    options.log_severity_level = 4
    # Resolve external data under os.devnull, so that a model cannot make the daemon read files.
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", os.devnull)
    try:
        return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"], enable_fallback=False)
    except Exception as error:  # The runtime's errors share no base class.
        if "external" in str(error).lower() or os.devnull in str(error):
            raise InputError(
                f"{name} references external tensors in another file; export it as one file"
            ) from error
        raise InputError(
            f"{name} is not a usable ONNX model ({error}); make one with `airtakt train`"
        ) from error


def _read_metadata(session: Any, name: str) -> dict[str, Any]:
    try:
        metadata: dict[str, Any] = json.loads(session.get_modelmeta().custom_metadata_map[METADATA_KEY])
        version, schema, fingerprint = metadata["format"], str(metadata["schema"]), metadata["fingerprint"]
    except (KeyError, TypeError, ValueError):
        raise InputError(f"{name} has no airtakt metadata; make a policy with `airtakt train`") from None
    if version != FORMAT_VERSION:
        raise InputError(
            f"{name} has policy format {version}, and this release reads {FORMAT_VERSION}; upgrade airtakt"
        )
    if schema not in SCHEMAS or fingerprint != SCHEMAS[schema].fingerprint:
        raise InputError(
            f"{name} was trained on feature schema {schema} {fingerprint}, which this release does not "
            "build; train it again"
        )
    return metadata
