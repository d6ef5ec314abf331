"""The user's own OCUDU configuration files: the settings that they state, and patched copies."""

import re
from collections import ChainMap
from collections.abc import Mapping, Sequence
from io import StringIO
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.error import CommentMark, YAMLError
from ruamel.yaml.tokens import CommentToken
from ruamel.yaml.util import load_yaml_guess_indent

from airtakt.core.errors import InputError, LimitError
from airtakt_twin.scenario import Scenario
from airtakt_twin.scenario.files import MAX_FILE_BYTES
from airtakt_twin.scenario.ran import DIRECTION_NAMES, LinkSettings
from airtakt_twin.tuning.changes import ChangeSet
from airtakt_twin.tuning.configuration import TDD_PATTERN_KEY
from airtakt_twin.tuning.vendors import ocudu
from airtakt_twin.tuning.vendors.ocudu import CHANNELS, P0_KEY, TDD_SECTION

DEFAULT_PCI = 1
_CARRIER_KEYS = {"channel_bandwidth_MHz": "bandwidth_mhz", "common_scs": "subcarrier_spacing_khz"}


class OcuduFile:
    """One gNB's YAML file. Raises `InputError` if `path` is not one, and `OSError` if it is unreadable."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if path.stat().st_size > MAX_FILE_BYTES:
            raise LimitError(f"{path} is over {MAX_FILE_BYTES:,} bytes; is it an OCUDU configuration?")
        try:
            self.text = path.read_text("utf-8-sig")
            self._yaml = YAML()
            self._yaml.preserve_quotes, self._yaml.width = True, MAX_FILE_BYTES
            self._document, indent, offset = load_yaml_guess_indent(self.text, yaml=self._yaml)
        except (YAMLError, UnicodeDecodeError) as error:
            raise InputError(f"{path} is not YAML in UTF-8: {' '.join(str(error).split())}") from None
        if not (isinstance(self._document, Mapping) and self._document.keys() & {"cell_cfg", "cells"}):
            raise InputError(f"{path} has neither cell_cfg nor cells; give the gNB's or DU's configuration")
        nested_key = re.search(r"^\w+:.*\n(?:[ ]*(?:#.*)?\n)*([ ]+)\w", self.text, re.MULTILINE)
        sequence_indents = (
            {"sequence": 4, "offset": 2} if offset is None else {"sequence": indent, "offset": offset}
        )
        self._yaml.indent(mapping=len(nested_key[1]) if nested_key else 2, **sequence_indents)
        self._common = self._document.get("cell_cfg") or CommentedMap()
        self.cells = self._document.get("cells") or [self._common]
        entries = [self._common, *(self.cells if isinstance(self.cells, list) else [None])]
        if not all(isinstance(entry, Mapping) for entry in entries) or not all(
            isinstance(entry.get(section) or {}, Mapping)
            for entry in entries
            for section in (*CHANNELS, TDD_SECTION)
        ):
            raise InputError(f"{path}: cell_cfg, each entry of cells and their sections must be mappings")

    def get_keys(self, cell: Mapping[str, Any], section: str | None = None) -> Mapping[str, Any]:
        """Return the keys of one of `cells`, or of its `section`, with those inherited from `cell_cfg`."""
        scopes = [(entry.get(section) or {}) if section else entry for entry in (cell, self._common)]
        return ChainMap(*map(dict, scopes))

    def patch(self, changes: ChangeSet, cell_indices: Sequence[int | None]) -> str:
        """Apply `changes`, and return the new text. `cell_indices` has the scenario's index of each cell."""
        cell_sections = ocudu.build_cell_sections(changes)
        common_sections = ocudu.build_common_sections(changes)
        if common_sections:
            self._document["cell_cfg"] = self._common
        for section, keys in common_sections.items():
            for key, value in keys.items():
                overriding = [cell for cell in self.cells if key in (cell.get(section) or ())]
                for entry in [*(cell for cell in overriding if cell is not self._common), self._common]:
                    if key == P0_KEY:  # The file knows the present target better than the twin does.
                        value = (
                            self.get_keys(entry, section).get(key, ocudu.DEFAULT_P0_DBM)
                            + changes.power_step_db
                        )
                    _set_key(entry, section, key, value)
        for cell, index in zip(self.cells, cell_indices, strict=True):
            for section, keys in cell_sections[index].items() if cell_sections and index is not None else ():
                for key, value in keys.items():
                    _set_key(cell, section, key, value)
        text = StringIO()
        self._yaml.dump(self._document, text)
        return text.getvalue()


def _set_key(entry: CommentedMap, section: str, key: str, value: object) -> None:
    """Set a key. A section that an anchor shares with other entries is copied first."""
    keys = entry.get(section)
    if not keys or keys.anchor.value or section not in dict(entry.non_merged_items()):
        _assign_key(entry, section, CommentedMap({**(keys or {}), key: value}))
    else:
        _assign_key(keys, key, value)


def _assign_key(mapping: CommentedMap, key: str, value: object) -> None:
    """Set a key. The lines below a mapping belong to its last scalar, so they move to the new last one."""
    tokens, index = _find_last_comment(mapping)
    mapping[key] = value
    if token := tokens[index]:
        end_of_line, _, lines_below = token.value.partition("\n")
        new_tokens, new_index = _find_last_comment(mapping)
        if lines_below and new_tokens is not tokens:
            token.value = f"{end_of_line}\n"
            new_tokens[new_index] = CommentToken(f"\n{lines_below}", CommentMark(0))


def _find_last_comment(node: Any) -> tuple[list[Any], int]:
    """Return the comment slots of the last scalar in `node`, and the index of the comment that follows it."""
    keys = [key for key, _ in node.non_merged_items()] if isinstance(node, CommentedMap) else range(len(node))
    if not keys:
        return [None], 0
    last = node[keys[-1]]
    if isinstance(last, CommentedMap | CommentedSeq) and not last.fa.flow_style() and not last.anchor.value:
        return _find_last_comment(last)
    return node.ca.items.setdefault(keys[-1], [None] * 4), 2 if isinstance(node, CommentedMap) else 0


def match_cells(files: Sequence[OcuduFile], scenario: Scenario) -> list[list[int | None]]:
    """Return the scenario's index of each cell of each file: by `ran.cell_ids`, or else by order.

    None marks a PCI that is not in `ran.cell_ids`. Raises `InputError` unless the files have every cell of
    the scenario, and its carrier.
    """
    pcis, cell_ids = _list_pcis(files), list(scenario.ran.cell_ids)
    if unmatched := [cell_id for cell_id in cell_ids if pcis.count(cell_id) != 1]:
        raise InputError(
            f"--config has the PCIs {pcis}, and needs PCI {unmatched[0]} of ran.cell_ids once; "
            "repeat --config for the file of each gNB, or correct ran.cell_ids"
        )
    if not cell_ids and len(pcis) != scenario.cells.size:
        raise InputError(
            f"--config has {len(pcis)} cells but the scenario has {scenario.cells.size}; "
            "repeat --config for the file of each gNB"
        )
    for key, value in _read_carrier(files).items():
        if value != (expected := getattr(scenario.carrier, key.removeprefix("carrier."))):
            raise InputError(
                f"--config has {key} = {value} but the scenario has {expected}; correct one of them"
            )
    index_by_pci = {cell_id: index for index, cell_id in enumerate(cell_ids)}
    indices = iter(map(index_by_pci.get, pcis) if cell_ids else range(len(pcis)))
    return [[next(indices) for _ in file.cells] for file in files]


def apply_files(files: Sequence[OcuduFile], scenario: Scenario) -> Scenario:
    """Return `scenario` with the link adaptation, PRB ranges and TDD pattern of `files`, and no others.

    Raises `InputError` if they do not match its cells, or if the twin cannot model a value.
    """
    indices = [index for file_indices in match_cells(files, scenario) for index in file_indices]
    cells = dict(zip(indices, ((file, cell) for file in files for cell in file.cells), strict=True))
    ordered_cells, prb_count = [cells[index] for index in range(scenario.cells.size)], scenario.carrier.prbs
    try:
        settings: dict[str, Any] = {f"ran.{name}": LinkSettings().model_dump() for name in DIRECTION_NAMES}
        settings |= _merge_cells([_read_cell(file, cell) for file, cell in ordered_cells])
        for name, channel in zip(DIRECTION_NAMES, CHANNELS, strict=True):
            sections = [file.get_keys(cell, channel) for file, cell in ordered_cells]
            ranges = [
                (keys.get("start_rb", 0), min(keys.get("end_rb", prb_count), prb_count)) for keys in sections
            ]
            settings[f"ran.{name}.prb_ranges"] = None if set(ranges) == {(0, prb_count)} else ranges
        return scenario.apply_overrides(settings)
    except (InputError, TypeError, ValueError) as error:
        raise InputError(f"--config has a setting that the twin cannot model: {error}") from None


def apply_files_to_base(files: Sequence[OcuduFile], base: Scenario) -> Scenario:
    """Return `base` with the profile, cells, carrier and settings of `files`. Raises `InputError`."""
    pcis = _list_pcis(files)
    settings = {"ran.profile": "ocudu", "ran.cell_ids": pcis if len(set(pcis)) == len(pcis) else ()}
    cells = {"cells.count": len(pcis), "cells.positions_m": ()} if base.cells.size != len(pcis) else {}
    return apply_files(files, base.apply_overrides(settings | cells | _read_carrier(files)))


def _list_pcis(files: Sequence[OcuduFile]) -> list[int]:
    pcis = [file.get_keys(cell).get("pci", DEFAULT_PCI) for file in files for cell in file.cells]
    if not all(isinstance(pci, int) for pci in pcis):
        raise InputError(f"--config has the PCIs {pcis}; each must be an integer")
    return pcis


def _read_carrier(files: Sequence[OcuduFile]) -> dict[str, Any]:
    """Return the bandwidth and subcarrier spacing that `files` state, by dotted scenario key."""
    return _merge_cells(
        [
            {f"carrier.{name}": keys[key] for key, name in _CARRIER_KEYS.items() if key in keys}
            for keys in (file.get_keys(cell) for file in files for cell in file.cells)
        ]
    )


def list_fixed_keys(files: Sequence[OcuduFile]) -> set[str]:
    """Return the scenario keys that cannot be changed through `files`."""
    fixed_keys = set()
    for file in files:
        for cell in file.cells:
            if file.get_keys(cell, "pusch").get("enable_cl_loop_pw_control"):
                fixed_keys.add("ran.uplink.power_offset_db")
            if "pattern2" in file.get_keys(cell, TDD_SECTION):
                fixed_keys.add(TDD_PATTERN_KEY)
    return fixed_keys


def _read_cell(file: OcuduFile, cell: Mapping[str, Any]) -> dict[str, Any]:
    settings = {
        f"ran.{name}.{key}": value
        for direction, (name, channel) in enumerate(zip(DIRECTION_NAMES, CHANNELS, strict=True))
        for key, value in ocudu.decode_link(file.get_keys(cell, channel), direction).items()
    }
    if first := file.get_keys(cell, TDD_SECTION):
        settings[TDD_PATTERN_KEY] = "".join(
            map(_decode_pattern, filter(None, (first, first.get("pattern2"))))
        )
    return settings


def _decode_pattern(keys: Mapping[str, Any]) -> str:
    period, downlink_count, uplink_count = (
        min(int(keys.get(key, default)), 80)
        for key, default in (("dl_ul_tx_period", 10), ("nof_dl_slots", 6), ("nof_ul_slots", 3))
    )
    return "D" * downlink_count + "S" * (period - downlink_count - uplink_count) + "U" * uplink_count


def _merge_cells(cell_settings: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    first, *others = cell_settings
    for other in others:
        for key in sorted(first.keys() | other.keys()):
            if first.get(key) != other.get(key):
                raise InputError(
                    f"the cells differ in {key}, but the twin has one value for all cells; "
                    "make them equal, or omit --config"
                )
    return dict(first)
