"""Dates and durations in the files of Stata, SPSS and SAS."""

from datetime import date, datetime, timedelta

import numpy as np
import pandas as pd
import pyreadstat
import pytest

import bayesimp as bi
from bayesimp.io.temporal_encoding import decode_times, encode_times, get_time_encoding

pytestmark = pytest.mark.filterwarnings("error")

WRITERS = {"dta": pyreadstat.write_dta, "sav": pyreadstat.write_sav, "xpt": pyreadstat.write_xport}
DAY = date(2020, 3, 26)
NOON = datetime(2020, 3, 26, 12, 0, 0, 125_000)
NOON_SECONDS = (NOON - datetime(1960, 1, 1)).total_seconds()
SPSS_DAY = (DAY - date(1582, 10, 14)).total_seconds()


@pytest.fixture
def read_column(tmp_path):
    def write_and_read(suffix, display_format, numbers, write_options=None, **options):
        path = tmp_path / f"data.{suffix}"
        frame = pd.DataFrame({"x": np.array(numbers, float), "y": 1.0})
        WRITERS[suffix](frame, path, variable_format={"x": display_format}, **write_options or {})
        return [None if pd.isna(cell) else cell for cell in bi.read(path, **options)["x"]]

    return write_and_read


@pytest.mark.parametrize(
    ("suffix", "display_formats", "number", "expected"),
    [
        ("dta", "%td %tdnn/dd/CCYY %-td %-tdMon_dd %d %dD_m_Y %-d", 22000, DAY),
        ("dta", "%td", -1, date(1959, 12, 31)),
        ("dta", "%td", 2936549, date(9999, 12, 31)),
        ("dta", "%td", 22000.5, datetime(2020, 3, 26, 12)),
        ("dta", "%tc %-tc %tcCCYY-NN-DD_HH:MM %tcHH:MM", NOON_SECONDS * 1000, NOON),
        ("dta", "%tC %tCDDmonCCYY", (NOON_SECONDS + 27) * 1000, NOON),
        ("dta", "%tcHH:MM %tcHH:MM:SS.sss %tchh:MM_am", 30 * 3600_000, timedelta(hours=30)),
        ("dta", "%tw %twCCYY!www", 60 * 52 + 51, date(2020, 12, 23)),
        ("dta", "%tm %-tmMon_CCYY", -1, date(1959, 12, 1)),
        ("dta", "%tq", 242, date(2020, 7, 1)),
        ("dta", "%th", 121, date(2020, 7, 1)),
        ("dta", "%ty %tg %9.0g", 2020, 2020),
        ("sav", "DATE11 ADATE10 EDATE10 SDATE10 JDATE7 QYR8 MOYR8 WKYR10", SPSS_DAY, DAY),
        ("sav", "DATETIME23.3 YMDHMS20 DATE11", SPSS_DAY + 43200.125, NOON),
        ("sav", "TIME8 DTIME12 MTIME8 TIME11.2", 30 * 3600, timedelta(hours=30)),
        ("sav", "TIME8 DTIME12 MTIME8", -90.25, timedelta(seconds=-90.25)),
        ("sav", "WKDAY9 MONTH9 F8.2", 3, 3),
        ("xpt", "DATE9. date9. MONYY7. YYQ6. WORDDATE18. YYMMDDN8. E8601DA10. YEAR4.", 22000, DAY),
        ("xpt", "DATETIME22.3 DTDATE9. E8601DT19. NLDATM30.", NOON_SECONDS, NOON),
        ("xpt", "TIME8. HHMM5. MMSS8. HOUR4. TOD8.", -30 * 3600, timedelta(hours=-30)),
        ("xpt", "BEST12. DAYS8. 8.2", 22000, 22000),
    ],
)
def test_display_formats_give_dates_and_durations(
    read_column, suffix, display_formats, number, expected
):
    for display_format in display_formats.split():
        assert read_column(suffix, display_format, [number, np.nan]) == [expected, None]


@pytest.mark.parametrize("display_format", ["%td", "%tc", "%tC", "%tw", "%tm", "%tq", "%th"])
def test_encoding_inverts_decoding(display_format):
    scale = 1_000_000_007 if display_format.lower() == "%tc" else 1
    numbers = pd.Series(np.arange(-3000.0, 3000) * scale)
    times = np.array(decode_times(numbers, "Stata", display_format).tolist(), "M8[us]")
    encoded = encode_times(times, get_time_encoding("Stata", display_format))
    np.testing.assert_array_equal(encoded, numbers)


FIRST_LEAP_SECOND = (datetime(1972, 7, 1) - datetime(1960, 1, 1)).total_seconds() * 1000


@pytest.mark.parametrize(
    ("display_format", "number"),
    [("%td", 99_999_999), ("%tc", 1e300), ("%tm", 0.5), ("%tC", FIRST_LEAP_SECOND)],
)
def test_an_invalid_date_leaves_the_numbers(read_column, display_format, number):
    with pytest.warns(bi.Notice, match="no valid dates"):
        assert read_column("dta", display_format, [1, number]) == [1, number]


def test_missing_codes_among_dates(read_column):
    days = [date(1959, 9, 24), DAY]
    assert read_column("dta", "%td", [-99, 22000], na_values=[-99]) == days
    assert read_column("dta", "%td", [-99, 22000], na_values={"x": [-99]}) == [None, DAY]
    declared = {"missing_ranges": {"x": [{"lo": -np.inf, "hi": 0}]}}
    assert read_column("sav", "DATE11", [-1, SPSS_DAY], declared) == [None, DAY]


def test_numeric_keeps_the_stored_numbers(read_column):
    assert read_column("dta", "%tm", [720, 721], numeric=["x"]) == [720, 721]
