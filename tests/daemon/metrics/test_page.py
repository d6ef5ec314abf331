"""The metrics page is rendered and sent in parts."""

import asyncio
from itertools import count

import pytest
from prometheus_client.parser import text_string_to_metric_families

from airtakt.daemon.metrics import exposition, time_slices


def test_chunks_are_bounded_and_preserve_labels():
    page, devices = exposition.MetricsPage(), ["arm", '%s "a" \\', "{0}%"]
    sites = [f"hall %d {index}" for index in range(2_000)]
    for site in sites:
        rows = exposition.format_label_rows(exposition.format_labels({"site": site}), {"device": devices})
        page.add(exposition.make_family("example", "An example.", rows, [0, 1, 2]))

    chunks = list(page.iter_chunks())

    assert max(map(len, chunks)) < 1.1 * exposition.CHUNK_BYTES < page.count_bytes() == sum(map(len, chunks))
    [family] = text_string_to_metric_families(b"".join(chunks).decode())
    assert [(sample.labels, sample.value) for sample in family.samples] == [
        ({"site": site, "device": device}, value) for site in sites for value, device in enumerate(devices)
    ]


@pytest.mark.parametrize(
    ("slice_s", "iteration_s", "expected_iterations"),
    [
        (time_slices.SLICE_S / 2, 0, 0),
        (time_slices.SLICE_S, 0, time_slices.ITERATIONS_PER_CALL),
        (time_slices.SLICE_S, time_slices.MAX_YIELD_S * 0.6, 2),
    ],
)
def test_slicer_yields_after_a_slice_for_a_bounded_time(
    monkeypatch, slice_s, iteration_s, expected_iterations
):
    clock_s, iterations = [0.0], count()
    monkeypatch.setattr(time_slices, "perf_counter", lambda: clock_s[0])

    async def run_other_work():
        for _ in iterations:
            clock_s[0] += iteration_s
            await asyncio.sleep(0)

    async def run_slice():
        slicer, other_work = time_slices.TimeSlicer(), asyncio.create_task(run_other_work())
        clock_s[0] += slice_s
        await slicer.yield_if_due()
        other_work.cancel()

    asyncio.run(run_slice())

    assert next(iterations) == expected_iterations
