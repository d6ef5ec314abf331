"""Creates the sources and recorders that a daemon's config names. Adapters are imported only if needed."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from airtakt.core.errors import InputError
from airtakt.daemon.attachments import Attachments, EventSink
from airtakt.daemon.config import Config, RecordingSettings, validate_settings

if TYPE_CHECKING:
    from airtakt.adapters.identity.poller import CorePoller
    from airtakt.adapters.ingest.sources import TelemetrySource


class Adapters:
    """The configured sources and recorders of all sites."""

    def __init__(self, config: Config, path: Path | None) -> None:
        """Validate the settings without opening anything. Raises `InputError` if they are invalid."""
        self._config, self._path = config, path
        self.sources = {
            name: list(self._create_sources(name)) for name, site in config.sites.items() if site.sources
        }
        self.cores = {
            name: self._create_core(name) for name, site in config.sites.items() if site.core is not None
        }
        recordings = [site.recording.path for site in config.sites.values() if site.recording]
        if len(set(recordings)) < len(recordings):
            raise InputError("two sites record to the same path; give each its own")

    def open_attachments(self) -> dict[str, Attachments]:
        """Open the recorders and return each site's attachments. Raises `InputError` or `OSError`."""
        return {
            name: Attachments(
                self.sources.get(name, ()),
                _open_recorder(site.recording) if site.recording else None,
                self.cores.get(name),
            )
            for name, site in self._config.sites.items()
        }

    def _create_core(self, site: str) -> "CorePoller":
        from airtakt.adapters.identity.poller import CorePoller
        from airtakt.adapters.identity.settings import CoreSettings

        table = self._config.sites[site].core
        return CorePoller(validate_settings(CoreSettings, table, self._path, ("sites", site, "core")))

    def _create_sources(self, site: str) -> Iterator["TelemetrySource"]:
        from airtakt.adapters.ingest.sources import TelemetrySource
        from airtakt.adapters.settings import STDIN, SourceSettings

        names = set()
        for index, table in enumerate(self._config.sites[site].sources):
            settings = validate_settings(SourceSettings, table, self._path, ("sites", site, "sources", index))
            settings = settings.resolve_location(self._path.parent if self._path else Path())
            if settings.location == STDIN:
                raise InputError("the daemon does not read standard input; pipe it into `airtakt feed -`")
            if not (settings.is_live or Path(settings.location).is_file()):
                raise InputError(f"site {site!r} has the source {settings.location}, which is not a file")
            if settings.display_name in names:
                raise InputError(
                    f"site {site!r} has two sources called {settings.display_name!r}; give each a name"
                )
            names.add(settings.display_name)
            yield TelemetrySource(settings)


def _open_recorder(settings: RecordingSettings) -> EventSink:
    from airtakt.adapters import recording

    return recording.Recorder(settings.path, settings.max_bytes)
