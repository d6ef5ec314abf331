"""The server's side of the codecs: encodes each node's download and decodes its upload."""

from collections.abc import Collection, Mapping

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, RecordDict

from airtakt.adapters.flower.delta_payload import (
    assign_prefixes,
    extract_tensors,
    find_message,
    insert_tensors,
    replace_arrays,
    supports_delta,
)
from airtakt.adapters.flower.exactness import ExactnessTracker
from airtakt.adapters.flower.payload import RECORD_KEY, get_instructions, pack_content, unpack_content
from airtakt.core.codec.container import Tensors
from airtakt.core.codec.downloads import DownloadEncoder
from airtakt.core.codec.tolerance import UpdateStatistics
from airtakt.core.codec.uploads import decode_upload
from airtakt.core.rounds import FULL_BITS, Plan


class TransferCodec:
    """The state of one job. Its memory is a few model copies, and a digest for each node."""

    def __init__(self, frozen: Collection[str] | None) -> None:
        self._encoder, self._exactness = DownloadEncoder(), ExactnessTracker(frozen)
        self._rng = np.random.default_rng()
        self._held_digests: dict[int, bytes] = {}
        self._contents: Mapping[int, RecordDict] = {}
        self._shared_model: Tensors = {}
        self._exact_names: set[str] = set()
        self._changed_names: set[str] = set()
        self._statistics: UpdateStatistics | None = None
        self._is_published = False
        self.noise_tolerance: float | None = None
        """For `RoundRequest`."""

    def begin_round(self, contents: Mapping[int, RecordDict], *, allows_delta: bool) -> None:
        """Take the content for each node id. The delta codec applies if they all have the same arrays."""
        first = next(iter(contents.values()))
        model, self._contents = extract_tensors(first), contents
        corrected = self._exactness.remove_rounding_errors(model)
        self._exact_names, self._changed_names = self._exactness.find_exact_names(model), set()
        is_shared = all(_has_same_arrays(content, first) for content in contents.values())
        self._shared_model = model | corrected if is_shared else {}
        if is_shared and corrected:
            records = dict(insert_tensors(first, corrected).array_records)
            self._contents = {node_id: RecordDict({**each, **records}) for node_id, each in contents.items()}
        self._is_published = allows_delta and is_shared and supports_delta(first)
        if self._is_published:
            self._encoder.publish_model(self._shared_model, self._exact_names)
            self._shared_model = self._encoder.model
        if self._statistics:
            self.noise_tolerance = self._statistics.compute_noise_tolerance(
                model, self._encoder.feedback_gain
            )
            self._statistics = None

    def estimate_download_bits(self, node_ids: Mapping[str, int]) -> dict[str, float]:
        """Return `RoundRequest.delta_download_bits` for the nodes that support the codec, given by name."""
        digests = {name: self._held_digests.get(node_id) for name, node_id in node_ids.items()}
        bits = self._encoder.estimate_download_bits(digests.values())
        return {name: bits[digest] for name, digest in digests.items()} if self._is_published else {}

    def encode_downloads(
        self, plan: Plan, node_ids: Mapping[str, int], *, is_training: bool
    ) -> dict[int, RecordDict]:
        """Return the content for each planned node id, with airtakt's record."""
        noises = plan.upload_noise or (0.0,) * len(plan.devices)
        # Until a reply confirms the new version, it is unknown which one the node holds.
        digests = {
            name: self._held_digests.pop(node_ids[name], None)
            for name, noise in zip(plan.devices, noises, strict=True)
            if noise
        }
        messages, contents = self._encoder.encode_downloads(digests.values()), {}
        packed: dict[tuple[int, int], dict[str, ArrayRecord]] = {}
        for name, noise, download_bits, upload_bits in zip(
            plan.devices, noises, plan.download_bits, plan.upload_bits, strict=True
        ):
            content, instructions = self._contents[node_ids[name]], ConfigRecord()
            if noise:
                content = replace_arrays(content, messages[digests[name]])
                instructions["upload-noise"] = noise if is_training else 0.0
            elif min(download_bits, upload_bits) < FULL_BITS:
                if (key := (0 if self._shared_model else id(content), download_bits)) not in packed:
                    packed[key] = self._pack_arrays(content, download_bits)
                content = RecordDict({**content, **packed[key]})
                instructions["upload-bits"] = upload_bits if is_training else 0
            contents[node_ids[name]] = RecordDict({**content, RECORD_KEY: instructions})
        return contents

    def encode_full_download(self, sent: RecordDict) -> RecordDict:
        """Return `sent` with a full transfer, for a node that lacked the base version."""
        return replace_arrays(sent, self._encoder.encode_downloads([None])[None])

    def record_reply(self, node_id: int, reply: RecordDict) -> None:
        """Record the version that `reply` confirms, also if it is too late to be counted."""
        if isinstance(digest := get_instructions(reply).get("held-digest"), bytes):
            self._held_digests[node_id] = digest

    def decode_update(self, node_id: int, reply: RecordDict, weight: float) -> RecordDict:
        """Return a training `reply` with plain arrays. Raises `InputError` if it is corrupt."""
        sent, energy = self._contents[node_id], None
        sent_keys, model = list(sent.array_records), self._shared_model or extract_tensors(sent)
        if (data := find_message(reply)) is None:
            reply = unpack_content(reply, sent)
            tensors = extract_tensors(reply, sent_keys)
        else:
            tensors, energy = decode_upload(data, model, self._encoder.version.digest)
            reply = insert_tensors(reply, tensors, sent_keys)
            reply.pop(RECORD_KEY, None)
        self._changed_names |= self._exactness.find_changed_names(model, tensors)
        if self._is_published:
            self._statistics = self._statistics or UpdateStatistics(self._encoder)
            self._statistics.add_update(tensors, weight, energy)
        return reply

    def finish_training_round(self) -> None:
        """Learn from the decoded updates which arrays training changes."""
        self._exactness.record_round(self._shared_model, self._changed_names)

    def _pack_arrays(self, content: RecordDict, bits: int) -> dict[str, ArrayRecord]:
        exact = {
            (key, name)
            for key, prefix in assign_prefixes(content).items()
            for name in content.array_records[key]
            if prefix + name in self._exact_names
        }
        return dict(pack_content(content, bits, self._rng, exact=exact).array_records)


def _has_same_arrays(first: RecordDict, second: RecordDict) -> bool:
    def list_arrays(content: RecordDict) -> list[tuple[str, str, bytes]]:
        return [
            (key, name, array.data)
            for key, record in content.array_records.items()
            for name, array in record.items()
        ]

    return list_arrays(first) == list_arrays(second)
