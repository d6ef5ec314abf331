"""Codec throughput, memory, encoded size and error per bit width, with NumPy float16 as the baseline."""

import tracemalloc
from functools import partial
from time import process_time
from timeit import repeat

import numpy as np

from airtakt.cli.output import print_table
from airtakt.core.codec import decode, encode
from airtakt.core.codec.downloads import DownloadEncoder
from airtakt.core.codec.uploads import decode_upload, encode_upload
from airtakt.core.codec.versions import decode_download, encode_download

PARAMETER_COUNTS = (2_500_000, 25_000_000)
BIT_WIDTHS = (1, 4, 8, 15, 16, 32)


def measure_codec(name, values, encoder, decoder):
    tracemalloc.start()
    data = encoder(values)
    decoded = decoder(data)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    encode_s, decode_s = (
        min(repeat(operation, timer=process_time, number=1, repeat=3))
        for operation in (partial(encoder, values), partial(decoder, data))
    )
    parameter_count = len(values)
    rates = [
        f"{parameter_count / elapsed_s / 1e6:,.0f}" for elapsed_s in (encode_s, decode_s, encode_s + decode_s)
    ]
    sizes = [f"{peak_bytes / 1e6:.0f}", f"{8 * len(data) / parameter_count:.2f}"]
    return [f"{parameter_count:,}", name, *rates, *sizes, f"{np.std(decoded - values):.2g}"]


def generate_rows(parameter_count):
    rng = np.random.default_rng(0)
    values = rng.standard_normal(parameter_count, np.float32)
    for bits in BIT_WIDTHS:
        yield measure_codec(str(bits), values, partial(encode, bits=bits, rng=rng), decode)
    yield measure_codec(
        "float16",
        values,
        lambda values: values.astype(np.float16).tobytes(),
        lambda data: np.frombuffer(data, np.float16).astype(np.float32),
    )


def measure_call(operation, name, value_count):
    """Return the result of `operation`, and a row with its speed and its peak memory in model copies."""
    start_s = process_time()
    operation()
    elapsed_s = process_time() - start_s
    tracemalloc.start()
    result = operation()
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    bits = f"{8 * len(result) / value_count:.2f}" if isinstance(result, bytes) else ""
    return result, [
        name,
        f"{value_count / elapsed_s / 1e6:.0f}",
        f"{peak_bytes / (4 * value_count):.2f}",
        bits,
    ]


def iter_delta_rows(value_count):
    rng, shape = np.random.default_rng(0), (10, value_count // 10_000, 1000)
    model = {f"{index}.weight": each for index, each in enumerate(rng.standard_normal(shape, np.float32))}

    def apply_update(tensors):
        return {
            name: each + np.float32(0.02) * rng.standard_normal(shape[1:], np.float32)
            for name, each in tensors.items()
        }

    encoders = [DownloadEncoder(), DownloadEncoder()]  # One for the timed call, one for the traced call.
    held, _ = (encoder.publish_model(model) for encoder in encoders)
    model, encoder = apply_update(model), encoders[0]

    def publish_and_encode():
        unused = encoders.pop()
        unused.publish_model(model)
        return unused.encode_downloads([held.digest])[held.digest]

    difference, row = measure_call(
        publish_and_encode, "publish a model and encode its difference", value_count
    )
    yield row
    version, row = measure_call(partial(decode_download, difference, held), "decode it", value_count)
    yield row
    full, row = measure_call(partial(encode_download, version), "encode a full download", value_count)
    yield row
    yield measure_call(partial(decode_download, full), "decode it", value_count)[1]
    trained = apply_update(version.dequantize_tensors())
    for noise in (0.25, 3):
        data, row = measure_call(
            partial(encode_upload, trained, version, noise, rng),
            f"encode an upload, noise {noise}",
            value_count,
        )
        yield row
        yield measure_call(
            partial(decode_upload, data, encoder.model, version.digest), "decode it", value_count
        )[1]


if __name__ == "__main__":
    print_table(
        "The delta codec at 25 million weights",
        ["operation", "million weights a CPU second", "peak memory, model copies", "bits a weight"],
        list(iter_delta_rows(25_000_000)),
    )
    print_table(
        "Standard normal float32; million parameters per CPU second",
        ["parameters", "bits", "encode", "decode", "both", "peak MB", "bits on the wire", "RMS error"],
        [row for parameter_count in PARAMETER_COUNTS for row in generate_rows(parameter_count)],
    )
