"""Passes a simulated job's downloads and uploads through the codecs, and reports their real sizes."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from airtakt.core.codec import decode, encode
from airtakt.core.codec.container import Tensor, Tensors
from airtakt.core.codec.downloads import DownloadEncoder
from airtakt.core.codec.sensitivity import is_bitwise_equal, is_quantizable
from airtakt.core.codec.tolerance import UpdateStatistics
from airtakt.core.codec.uploads import decode_upload, encode_upload
from airtakt.core.rounds import FULL_BITS, Plan, RoundRequest


class SimulatedDownload(NamedTuple):
    tensors: Tensors
    """The model as the learner receives it."""
    size_bytes: int


@dataclass(frozen=True)
class SimulatedUpload:
    """A delta codec message, or a fixed-width upload as the server decodes it."""

    content: bytes | Tensors
    size_bytes: int


class ModelTransport:
    def __init__(self, exact_names: Collection[str], rng: np.random.Generator) -> None:
        """The tensors in `exact_names` are never quantized."""
        self._exact_names, self._rng = exact_names, rng
        self._encoder = DownloadEncoder()
        self._digests: dict[int | None, bytes] = {}  # By round.
        self._held_digests: dict[str, bytes | None] = {}
        self._statistics: UpdateStatistics | None = None

    def publish_model(
        self, model: Tensors, request: RoundRequest, held_rounds: Mapping[str, int | None]
    ) -> RoundRequest:
        """Publish `model` for the delta codec, and return `request` with the codec's fields."""
        encoder, statistics = self._encoder, self._statistics
        self._digests[request.round] = encoder.publish_model(model, self._exact_names).digest
        self._held_digests = {name: self._digests.get(held) for name, held in held_rounds.items()}
        self._statistics = UpdateStatistics(encoder)
        bits = encoder.estimate_download_bits(self._held_digests.values())
        return replace(
            request,
            delta_download_bits={name: bits[digest] for name, digest in self._held_digests.items()},
            noise_tolerance=statistics.compute_noise_tolerance(model, encoder.feedback_gain)
            if statistics
            else None,
        )

    def iter_downloads(self, model: Tensors, plan: Plan) -> Iterator[SimulatedDownload]:
        """Yield the download of each of `plan.devices`."""
        delta_names = [name for name, noise in zip(plan.devices, plan.upload_noise, strict=False) if noise]
        messages = self._encoder.encode_downloads(self._held_digests[name] for name in delta_names)
        # Every message decodes to the published version, as its digest guarantees.
        published = self._encoder.version.dequantize_tensors() if delta_names else {}
        by_width: dict[int, SimulatedDownload] = {}
        for name, bits in zip(plan.devices, plan.download_bits, strict=True):
            if name in delta_names:
                yield SimulatedDownload(published, len(messages[self._held_digests[name]]))
                continue
            if bits not in by_width:
                decoded = {key: self._apply_fixed_width(key, tensor, bits) for key, tensor in model.items()}
                by_width[bits] = SimulatedDownload(
                    {key: tensor for key, (tensor, _) in decoded.items()},
                    sum(size_bytes for _, size_bytes in decoded.values()),
                )
            yield by_width[bits]

    def encode_upload(
        self, trained: Tensors, received: Tensors, model: Tensors, plan: Plan, index: int
    ) -> SimulatedUpload:
        """Return the upload of `plan.devices[index]`, which trained on the download `received` of `model`."""
        if plan.upload_noise and (noise := plan.upload_noise[index]):
            data = encode_upload(trained, self._encoder.version, noise, self._rng, self._exact_names)
            return SimulatedUpload(data, len(data))
        bits, tensors, total_bytes = plan.upload_bits[index], dict(trained), 0
        for name, tensor in trained.items():
            if bits < FULL_BITS and is_bitwise_equal(tensor, received[name]):
                tensors[name] = model[name]
            elif min(bits, plan.download_bits[index]) < FULL_BITS and self._is_lossy(name, tensor):
                update, size_bytes = self._apply_fixed_width(name, tensor - received[name], bits)
                tensors[name], total_bytes = model[name] + update, total_bytes + size_bytes
            else:
                total_bytes += tensor.nbytes
        return SimulatedUpload(tensors, total_bytes)

    def decode_upload(self, upload: SimulatedUpload, model: Tensors, weight: float) -> Tensors:
        """Return the exact `model` plus the update in `upload`, which is aggregated with `weight`."""
        tensors, energy = (
            decode_upload(upload.content, model, self._encoder.version.digest)
            if isinstance(upload.content, bytes)
            else (upload.content, None)
        )
        if self._statistics:
            self._statistics.add_update(tensors, weight, energy)
        return tensors

    def _is_lossy(self, name: str, tensor: Tensor) -> bool:
        return name not in self._exact_names and is_quantizable(name, tensor)

    def _apply_fixed_width(self, name: str, tensor: Tensor, bits: int) -> tuple[Tensor, int]:
        if bits == FULL_BITS or not self._is_lossy(name, tensor):
            return tensor, tensor.nbytes
        data = encode(tensor, bits, self._rng)
        return decode(data).reshape(tensor.shape).astype(tensor.dtype, copy=False), len(data)
