"""Settings of a site's 5G core, from the daemon's config file."""

from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationInfo, model_validator

DEFAULT_PORT = 9090
MIN_GNB_ID_BITS, MAX_GNB_ID_BITS = 22, 32


def _normalize_url(text: str) -> str:
    url = urlsplit(text if "://" in text else f"http://{text}")
    if url.scheme not in ("http", "https") or not url.hostname or url.query or url.username:
        raise ValueError("use the function's metrics address, such as http://127.0.0.5:9090")
    port = "" if url.port or url.scheme == "https" else f":{DEFAULT_PORT}"
    path = url.path.rstrip("/")
    for endpoint in ("/ue-info", "/gnb-info", "/pdu-info", "/metrics"):
        path = path.removesuffix(endpoint)
    return f"{url.scheme}://{url.netloc}{port}{path}"


def _resolve_path(path: Path, info: ValidationInfo) -> Path:
    return Path(info.context or ".", path)


BaseUrl = Annotated[str, AfterValidator(_normalize_url)]


class GnbSettings(BaseModel):
    """What the join needs to know about the gNB behind one source."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    id: Annotated[int, Field(ge=0, lt=2**MAX_GNB_ID_BITS)] | None = None
    """The gNB ID. Required if the core or the site has several gNBs."""
    id_bits: Annotated[int, Field(ge=MIN_GNB_ID_BITS, le=MAX_GNB_ID_BITS)] | None = None
    """The length of the gNB ID. Required if a cell identity starts with the IDs of several gNBs."""
    log: Annotated[Path, AfterValidator(_resolve_path)] | None = None
    """The log file of an OCUDU or srsRAN gNB, whose reports contain no NGAP ID."""


class CoreSettings(BaseModel):
    """The info API of a 5G core."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    type: Literal["open5gs"]
    amf: BaseUrl
    smf: BaseUrl | None = None
    """Required for `ip:` bindings."""
    poll_period_s: Annotated[float, Field(ge=0.05, le=5)] = 1.0
    gnbs: dict[str, GnbSettings] = {}
    """By source name."""

    @model_validator(mode="after")
    def _check_distinct_logs(self) -> Self:
        logs = [gnb.log for gnb in self.gnbs.values() if gnb.log]
        if len(set(logs)) < len(logs):
            raise ValueError(
                "two entries of gnbs have the same log; a CU's log is ambiguous for several DUs, "
                "so bind their devices by RNTI"
            )
        return self
