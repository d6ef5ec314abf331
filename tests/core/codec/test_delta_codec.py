import struct
import tracemalloc
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import entropy

from airtakt.core.codec import container, decode
from airtakt.core.codec.container import MessageKind, MissingBaseError, TensorMode, TensorSpec
from airtakt.core.codec.downloads import DownloadEncoder
from airtakt.core.codec.entropy import EntropyReader, EntropyWriter
from airtakt.core.codec.tolerance import UpdateStatistics
from airtakt.core.codec.uploads import decode_upload, encode_upload
from airtakt.core.codec.versions import decode_download, encode_download
from airtakt.core.errors import InputError

seeds = st.integers(0, 2**32)
DISTRIBUTIONS = {
    "normal": lambda rng, size: rng.normal(size=size),
    "signs": lambda rng, size: rng.choice([-0.7, 0.7], size),
    "heavy": lambda rng, size: rng.standard_t(2, size),
    "sparse": lambda rng, size: rng.normal(size=size) * (np.arange(size) % 97 == 0),
}


def make_model(rng):
    return {
        "dense.weight": rng.normal(size=(60, 80)).astype(np.float32),
        "dense.bias": np.zeros(60, np.float32),
        "half.weight": rng.normal(size=(20, 30)).astype(np.float16),
        "double": rng.normal(size=(20, 30)).T,
        "norm.running_var": rng.random(60).astype(np.float32),
        "indices": rng.permutation(512).reshape(16, 32).astype(np.float64),
        "mask": np.triu(np.full((20, 20), -np.inf, np.float32), 1),
        "frozen.weight": rng.normal(size=(30, 30)).astype(np.float32),
        "count": np.array(3),
        "empty": np.zeros((0, 3), bool),
    }


TRAINED = ("dense.weight", "dense.bias", "half.weight", "double", "norm.running_var")
LOSSLESS = ("norm.running_var", "indices", "mask", "frozen.weight", "count", "empty")


def add_noise(model, rng, scale=0.01):
    changes = {name: scale * rng.normal(size=model[name].shape) for name in TRAINED}
    return model | {
        name: (model[name] + change).astype(model[name].dtype) for name, change in changes.items()
    }


def assert_models_equal(first, second, names=None):
    assert list(first) == list(second)
    for name in names or first:
        np.testing.assert_array_equal(first[name], second[name], strict=True)


@pytest.mark.parametrize("step", [0.01, 0.25, 1, 2, 4, 16, 64])
def test_integers_round_trip_near_their_entropy(step):
    rng = np.random.default_rng(0)
    values = np.floor(rng.laplace(size=60_000) / step + rng.random(60_000)).astype(np.int32)
    writer = EntropyWriter()
    writer.write_integers(values)
    frame = b"".join(writer.compress_streams())
    assert np.array_equal(EntropyReader(memoryview(frame), 10**6).read_integers(len(values)), values)
    assert 8 * len(frame) / len(values) < 1.15 * entropy(np.unique_counts(values).counts, base=2) + 0.03


@settings(max_examples=20, deadline=None)
@given(seeds, st.sampled_from(list(DISTRIBUTIONS)), st.floats(0.01, 16), st.sampled_from([1e-6, 1, 333.3]))
def test_upload_is_unbiased_and_within_its_noise_bound(seed, distribution, noise, scale):
    rng, encoder, repeats = np.random.default_rng(seed), DownloadEncoder(), 40
    model = {"weight": 1000 * scale * rng.normal(size=5000)}
    version, update = encoder.publish_model(model), scale * DISTRIBUTIONS[distribution](rng, 5000)
    trained = {"weight": version.dequantize_tensors()["weight"] + update}
    decoded = [
        decode_upload(encode_upload(trained, version, noise, rng), model, version.digest)
        for _ in range(repeats)
    ]
    errors = np.array([each.tensors["weight"] - model["weight"] - update for each in decoded])
    error_energy = (errors**2).sum(axis=1).mean()
    assert decoded[0].energy == pytest.approx(update @ update)
    assert error_energy <= 1.3 * noise * (update @ update)
    # The mean of independent unbiased errors has 1 / repeats of their energy; a bias would remain whole.
    assert (errors.mean(axis=0) ** 2).sum() <= 4 * error_energy / repeats + 1e-12 * scale**2


@settings(max_examples=25, deadline=None)
@given(
    seeds,
    st.lists(
        st.lists(
            st.sampled_from(["deliver", "lose download", "lose reply", "restart", "absent"]),
            min_size=3,
            max_size=3,
        ),
        max_size=12,
    ),
)
def test_both_sides_agree_after_any_losses(seed, rounds):
    rng, encoder = np.random.default_rng(seed), DownloadEncoder()
    model, held, assumed = make_model(rng), [None] * 3, [None] * 3
    for events in rounds:
        model = add_noise(model, rng, 10 ** rng.uniform(-5, 0))
        version = encoder.publish_model(model, ["frozen.weight"])
        messages = encoder.encode_downloads([*assumed, None])
        for index, event in enumerate(events):
            if event == "restart":
                held[index] = None
            if event in ("absent", "lose download"):
                continue
            try:
                held[index] = decode_download(messages[assumed[index]], held[index])
            except MissingBaseError:
                assert held[index] is None or held[index].digest != assumed[index]
                held[index] = decode_download(messages[None], held[index])
            assert_models_equal(held[index].dequantize_tensors(), version.dequantize_tensors())
            assert_models_equal(held[index].dequantize_tensors(), model, LOSSLESS)
            if event != "lose reply":
                assumed[index] = version.digest


def test_download_error_does_not_accumulate_and_history_is_bounded():
    rng, encoder = np.random.default_rng(0), DownloadEncoder()
    weights, held, digests = rng.normal(size=10_000).astype(np.float32), None, []
    drift = np.float32(0.001) * np.sign(weights)
    for _ in range(150):
        weights += 0.001 * rng.normal(size=len(weights)).astype(np.float32) + drift
        digests.append(encoder.publish_model({"weight": weights}).digest)
        base_digest = held and held.digest
        held = decode_download(encoder.encode_downloads([base_digest])[base_digest], held)
    assert np.abs(held.dequantize_tensors()["weight"] - weights).max() < 20 * 0.0014
    bases = [digests[-2], digests[-11], digests[0], None]
    messages, estimates = encoder.encode_downloads(bases), encoder.estimate_download_bits(bases)
    bits = [8 * len(messages[base]) / len(weights) for base in bases]
    assert bits[0] < 1
    assert bits[0] < bits[1] < bits[2] == bits[3]
    assert [estimates[base] for base in bases] == pytest.approx(bits, rel=0.25)
    assert decode_download(messages[digests[0]]).digest == held.digest


def test_unchanged_model_costs_only_headers_and_returns_exactly():
    rng, encoder = np.random.default_rng(0), DownloadEncoder()
    model = make_model(rng)
    version = encoder.publish_model(model)
    assert len(encode_download(encoder.publish_model(model), version)) < 100
    data = encode_upload(version.dequantize_tensors(), version, 1, rng)
    assert len(data) < 100
    assert_models_equal(decode_upload(data, model, version.digest).tensors, model)


def test_upload_keeps_statistics_exact_and_accepts_another_layout():
    rng, encoder = np.random.default_rng(0), DownloadEncoder()
    model = make_model(rng)
    version = encoder.publish_model(model, ["frozen.weight"])
    gradient = 1e-4 * model["dense.weight"]
    trained = add_noise(version.dequantize_tensors(), rng) | {
        "count": np.array(4),
        "extra": rng.random(5),
        "dense.weight": gradient,
    }
    decoded = decode_upload(encode_upload(trained, version, 0.01, rng), model, version.digest).tensors
    assert_models_equal(decoded, trained, (*LOSSLESS, "extra"))
    assert np.linalg.norm(decoded["dense.weight"] - gradient) < 0.1 * np.linalg.norm(gradient)


def test_diverged_or_outdated_upload_is_refused():
    rng, encoder = np.random.default_rng(0), DownloadEncoder()
    model = make_model(rng)
    version = encoder.publish_model(model)
    with pytest.raises(InputError, match=r"'dense\.weight' contains NaN"):
        encode_upload(add_noise(model, rng, np.nan), version, 1, rng)
    data = encode_upload(model, version, 1, rng)
    with pytest.raises(MissingBaseError):
        decode_upload(data, model, encoder.publish_model(add_noise(model, rng)).digest)
    with pytest.raises(InputError, match="version 2"):
        decode(data)


@pytest.fixture(scope="module")
def messages_with_decoders():
    rng, encoder = np.random.default_rng(0), DownloadEncoder()
    model = make_model(rng)
    base = encoder.publish_model(add_noise(model, rng))
    version = encoder.publish_model(model)
    upload = encode_upload(add_noise(model, rng), version, 1, rng)
    return [
        (encode_download(version), decode_download),
        (encode_download(version, base), lambda data: decode_download(data, base)),
        (upload, lambda data: decode_upload(data, model, version.digest)),
    ]


@settings(deadline=None)
@given(st.integers(0, 2), st.floats(0, 1, exclude_max=True), st.integers(1, 255))
def test_truncated_or_damaged_data_is_refused(messages_with_decoders, index, share, mask):
    data, decode_message = messages_with_decoders[index]
    offset = int(share * len(data))
    for damaged in (
        data[:offset],
        data + b"\0",
        data[:offset] + bytes([data[offset] ^ mask]) + data[offset + 1 :],
    ):
        with pytest.raises(InputError):
            decode_message(damaged)


@settings(deadline=None, max_examples=200)
@given(st.integers(0, 1), st.floats(0, 1, exclude_max=True), st.integers(1, 255))
def test_damage_under_a_valid_checksum_never_yields_another_model(messages_with_decoders, index, share, mask):
    data, decode_message = messages_with_decoders[index]
    body = bytearray(data[:-4])
    body[int(share**3 * len(body))] ^= mask
    try:
        version = decode_message(bytes(body) + struct.pack("<I", zlib.crc32(body)))
    except InputError:
        return
    assert_models_equal(version.dequantize_tensors(), decode_message(data).dequantize_tensors())


@pytest.mark.parametrize("mode", [TensorMode.EXACT, TensorMode.CODES_INT32])
@pytest.mark.parametrize("shape", [(10**9,), (10**7, 10**7), (2**40, 2**40, 0), (-1,)])
def test_header_cannot_cause_a_large_allocation(shape, mode):
    writer = container.start_message({"weight": TensorSpec("float32", shape)}, {})
    writer.write_control(container.NO_DIGEST)
    container.write_mode(writer, mode, 1.0)
    data = container.finish_message(writer, MessageKind.DOWNLOAD, container.NO_DIGEST)
    tracemalloc.start()
    with pytest.raises(InputError):
        decode_download(data)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 10**6


@pytest.mark.parametrize(("correlation", "expected"), [(1, 8), (0.5, 4.5), (0, 1)])
def test_noise_tolerance_follows_the_updates_correlation(correlation, expected):
    rng, encoder = np.random.default_rng(0), DownloadEncoder()
    model = {"weight": 100 * rng.normal(size=20_000)}
    version = encoder.publish_model(model)
    statistics, common, decoded = UpdateStatistics(encoder), rng.normal(size=20_000), []
    for _ in range(8):
        update = np.sqrt(correlation) * common + np.sqrt(1 - correlation) * rng.normal(size=20_000)
        data = encode_upload({"weight": version.dequantize_tensors()["weight"] + update}, version, 2, rng)
        tensors, energy = decode_upload(data, model, version.digest)
        statistics.add_update(tensors, 3, energy)
        decoded.append(tensors["weight"])
    mean = {"weight": np.mean(decoded, axis=0)}
    assert statistics.compute_noise_tolerance(mean, 0) == pytest.approx(expected, rel=0.1)
    assert statistics.compute_noise_tolerance(mean, 0.5) == pytest.approx(expected / 10, rel=0.1)
    assert statistics.compute_noise_tolerance({"weight": np.median(decoded, axis=0)}, 0) is None
