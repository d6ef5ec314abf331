"""The arrival traces of `airtakt sensors --arrivals`."""

import pytest

from airtakt.core.errors import InputError
from airtakt.workflows.arrivals import read_interarrival_times_s

TIMES = ("2025-06-14 23:59:30", "2025-06-15 00:00:00", "2025-06-15 00:01:00")
EPOCHS = (1_750_000_000, 1_750_000_030, 1_750_000_090)


def make_trace(header, row_format, values):
    return header + "".join(row_format.format(value, number=n) + "\n" for n, value in enumerate(values))


@pytest.fixture
def read_trace(write):
    def read_content(content, column=None, unit=None, sensor_column=None):
        messages = []
        interarrivals_s = read_interarrival_times_s(
            write(content), column, unit, messages.append, sensor_column
        )
        return interarrivals_s.tolist(), messages[0]

    return read_content


TRACES = {
    "value first": make_trace("value,created_at\n", "20.{number},{}", TIMES),
    "id first": make_trace("id,logged,serial\n", "{number},{},1700000000", EPOCHS),
    "name first": make_trace("entity_id,last_changed,last_updated\n", "oven,{0},{0}", TIMES),
    "date and time": make_trace("", "{} {number} 7 21.4", TIMES),
    "date and time with header": make_trace("Date;Time\n", "{}", [time.replace(" ", ";") for time in TIMES]),
    "minutes": make_trace("time (min),value\n", "{},20", (0, 0.5, 1.5)),
    "elapsed milliseconds": make_trace("id,elapsed_ms\n", "{number},{}", (0, 30_000, 90_000)),
    "inter-arrival times": "inter_arrival_time_s\n30\n60\n",
    "seconds and nanoseconds": "sec,nanosec\n1750000000,0\n1750000029,999999999\n1750000090,0\n",
    "no header": make_trace("sep=,\nLidar\n", "{number},{}.5,100", EPOCHS),
    "quoted line break": make_trace("timestamp,note\n", '{},"door\nopen"', TIMES),
    "UTF-16": make_trace("time\n", "{}", TIMES).encode("utf-16"),
}


@pytest.mark.parametrize("name", TRACES)
def test_time_column_and_unit_are_found(read_trace, name):
    interarrivals_s, message = read_trace(TRACES[name])
    assert interarrivals_s == pytest.approx([30, 60])
    assert " over 90 s. " in message


def test_sensors_are_separated(read_trace):
    text = "time_s,sensor\n" + "".join(f"{10 * n},oven\n{10 * n + 1},press\n" for n in range(3))
    interarrivals_s, message = read_trace(text)
    assert (interarrivals_s, "names 2 sensors" in message) == ([10] * 4, True)


@pytest.mark.parametrize("names", [("oven", "press"), (7, 12)])
def test_sensors_without_a_header_are_separated_where_the_time_order_shows_them(read_trace, names):
    rows = [f"{EPOCHS[0] + 10 * n + index},{name}\n" for index, name in enumerate(names) for n in range(3)]
    assert read_trace("".join(rows))[0] == [10] * 4
    assert read_trace("".join(sorted(rows)), sensor_column="2")[0] == [10] * 4
    assert read_trace("".join(sorted(rows)), sensor_column="")[0] == [1, 9, 1, 9, 1]


def test_intervals_too_short_for_milliseconds_are_seconds(read_trace):
    assert read_trace("time\n0.5\n0.55\n0.65\n")[0] == pytest.approx([0.05, 0.1])


def test_possible_sensor_column_gets_a_note(read_trace):
    assert "If column 'room' names several" in read_trace("time_s,room\n0,a\n1,b\n10,a\n11,b\n")[1]


def test_invalid_rows_are_counted(read_trace):
    interarrivals_s, message = read_trace("size;Time (ms)\n100;500\n100;n/a\n100\n100;750\n100;1000\n")
    assert (interarrivals_s, "1 malformed, 1 impossible value" in message) == ([0.25, 0.25], True)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("value,level\n20.5,1\n20.7,2\n", {}, "no column evidently contains times.*--column"),
        ("0.3\n0.1\n0.2\n", {}, "no column evidently"),
        ("a,b\n1750000000,1750000005\n1750000009,1750000011\n", {}, "'a' and 'b' may each"),
        ("date,hour\n2025-06-14,10\n2025-06-14,11\n2025-06-15,10\n", {}, "without a time of day"),
        ("time (ticks)\n0.5\n1.5\n", {}, "unknown unit; set --time-unit"),
        ("time\n0.5\n1.5\n", {}, "fit several.*--time-unit"),
        ("".join(f"{EPOCHS[0] + n},{'ab'[n % 2]}\n" for n in range(6)), {}, "--sensor-column 2"),
        ("".join(f"{EPOCHS[0] + n},{n % 2}\n" for n in range(6)), {}, "--sensor-column 2"),
        ("time\n0.5\n1.5\n", {"unit": "weeks"}, "'weeks' is unknown"),
    ],
)
def test_undecidable_trace_is_refused(read_trace, text, options, message):
    with pytest.raises(InputError, match=message):
        read_trace(text, **options)


def test_options_select_column_and_unit(read_trace):
    assert read_trace("a,b\n1,500\n2,750\n", "b", "ms")[0] == [0.25]
