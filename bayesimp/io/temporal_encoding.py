"""Convert between dates or durations and the numbers that Stata, SPSS and SAS store for them."""

import re
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

type Software = Literal["Stata", "SPSS", "SAS"]

_MILLISECOND, _SECOND, _DAY = 1_000, 1_000_000, 86_400_000_000  # in microseconds
_MIN_TIME = np.datetime64("0001-01-01", "us")
_MAX_TIME = np.datetime64("10000-01-01", "us")
_MAX_MICROSECONDS = 2.0**62
_MONTHS_PER_PERIOD = {"month": 1, "quarter": 3, "half_year": 6}
# The instant after each leap second. Stata's %tC counts them, and %tc does not.
_LEAP_SECOND_ENDS = np.sort(
    np.array(
        [f"{1900 + year}-07" for year in (72, 81, 82, 83, 85, 92, 93, 94, 97, 112, 115)]
        + [f"{1900 + year}-01" for year in (*range(73, 81), 88, 90, 91, 96, 99, 106, 109, 117)],
        "M8[us]",
    )
)


@dataclass(frozen=True)
class TimeEncoding:
    """What a stored number counts. `unit` is a number of microseconds or a calendar period."""

    kind: Literal["date", "datetime", "duration"]
    unit: int | Literal["week", "month", "quarter", "half_year"]
    epoch: str = "1960-01-01"
    counts_leap_seconds: bool = False


_SPSS_EPOCH = "1582-10-14"
_FORMAT_PATTERNS: dict[Software, dict[str, TimeEncoding]] = {
    # %ty is absent because it stores the year itself.
    "Stata": {
        r"%-?t?d.*": TimeEncoding("date", _DAY),
        r"%-?tc.*": TimeEncoding("datetime", _MILLISECOND),
        r"%-?tC.*": TimeEncoding("datetime", _MILLISECOND, counts_leap_seconds=True),
        r"%-?tw.*": TimeEncoding("date", "week"),
        r"%-?tm.*": TimeEncoding("date", "month"),
        r"%-?tq.*": TimeEncoding("date", "quarter"),
        r"%-?th.*": TimeEncoding("date", "half_year"),
    },
    "SPSS": {
        r"[AEJS]?DATE|(Q|MO|WK)YR": TimeEncoding("date", _SECOND, _SPSS_EPOCH),
        r"DATETIME|YMDHMS": TimeEncoding("datetime", _SECOND, _SPSS_EPOCH),
        r"[DM]?TIME": TimeEncoding("duration", _SECOND),
    },
    "SAS": {
        r"DATE|DAY|(DDMMYY|MMDDYY|YYMMDD|MMYY|YYMM|YYQR?)[BCDNPS]?|DOWNAME|P?D?JUL(DAY|IAN|G|I)"
        r"|MON(NAME|TH|YY)|QTRR?|WEEK(DAT[EX]|DAY|[UVW])|WORDDAT[EX]|YEAR|YYMON|YYQZ|YYWEEK[UVW]"
        r"|NENGO|MINGUO|H(EB)?DATE|(B|E|IS)8601DA|NLDATE\w*"
        r"|[A-Z]{3}DF(DD|DE|DN|DWN|MN|MY|WDX|WKX)": TimeEncoding("date", _DAY),
        r"DATETIME|DATEAMPM|MDYAMPM|DT(DATE|MONYY|WKDATX|YEAR|YYQC)|(B|E|IS)8601(D[NTXZ]|LX)"
        r"|NLDATM\w*|[A-Z]{3}DFDT": TimeEncoding("datetime", _SECOND),
        r"TIME|TIMEAMPM|TOD|HHMM|HOUR|MMSS|(B|E|IS)8601(T[MXZ]|LZ)|NLTIM(E|AP)": TimeEncoding(
            "duration", _SECOND
        ),
    },
}
STATA_CLOCK_FORMAT = re.compile(r"%-?t[cC](?:[Hh]{2}|MM|mm|SS|ss|[AaPp]\.?[Mm]|[s:._ ])+")


def get_format_name(display_format: str) -> str:
    """An SPSS or SAS format without its width: DATE for date9."""
    return display_format.upper().rstrip("0123456789.")


def get_time_encoding(software: Software, display_format: str) -> TimeEncoding | None:
    """The encoding that a display format implies, or None for a format of plain numbers."""
    name = display_format if software == "Stata" else get_format_name(display_format)
    patterns = _FORMAT_PATTERNS[software].items()
    return next((encoding for pattern, encoding in patterns if re.fullmatch(pattern, name)), None)


def decode_times(numbers: pd.Series, software: Software, display_format: str) -> pd.Series | None:
    """`numbers` as `datetime.date`, datetime64 or timedelta64; None if a value has no equivalent.

    A week, month, quarter or half-year becomes its first day.
    """
    encoding = get_time_encoding(software, display_format)
    assert encoding is not None
    present = numbers.notna().to_numpy()
    values = numbers.to_numpy(float)[present]
    if not (np.abs(values) < _MAX_MICROSECONDS / _get_max_unit_length(encoding)).all():
        return None
    times = _decode_values(values, encoding)
    if encoding.kind != "duration" and not ((times >= _MIN_TIME) & (times < _MAX_TIME)).all():
        return None
    # Fractions of a calendar period, and instants within a leap second, have no equivalent.
    is_lossy = isinstance(encoding.unit, str) or encoding.counts_leap_seconds
    if is_lossy and not np.allclose(encode_times(times, encoding), values, rtol=0, atol=1e-3):
        return None
    is_clock = STATA_CLOCK_FORMAT.fullmatch(display_format)
    if is_clock and (np.abs(values) < 365 * _DAY / _MILLISECOND).all():
        times = times - np.datetime64(encoding.epoch)
    column = np.full(len(numbers), "NaT", times.dtype)
    column[present] = times
    if encoding.kind == "date" and (times == times.astype("M8[D]")).all():
        dates = np.where(present, column.astype("M8[D]").astype(object), np.nan)
        return pd.Series(dates, numbers.index, dtype=object)
    return pd.Series(column, numbers.index)


def encode_times(times: np.ndarray, encoding: TimeEncoding) -> np.ndarray:
    """The stored numbers, with NaN for NaT and for a time that does not start a calendar period."""
    epoch = np.datetime64(encoding.epoch, "us")
    times = epoch + times.astype("m8[us]") if times.dtype.kind == "m" else times.astype("M8[us]")
    present = ~np.isnat(times)
    times = np.where(present, times, epoch)
    if isinstance(encoding.unit, int):
        elapsed = (times - epoch).astype(np.int64)
        if encoding.counts_leap_seconds:
            elapsed += _SECOND * np.searchsorted(_LEAP_SECOND_ENDS, times, "right")
        whole, remainder = np.divmod(np.abs(elapsed), encoding.unit)
        return np.where(present, np.sign(elapsed) * (whole + remainder / encoding.unit), np.nan)
    if encoding.unit == "week":
        years = times.astype("M8[Y]")
        weeks = (times - years) // np.timedelta64(7, "D")
        periods = 52 * (years - epoch.astype("M8[Y]")).astype(np.int64) + weeks
    else:
        months = (times.astype("M8[M]") - epoch.astype("M8[M]")).astype(np.int64)
        periods = months // _MONTHS_PER_PERIOD[encoding.unit]
    return np.where(present & (_decode_values(periods, encoding) == times), periods, np.nan)


def format_duration(duration: pd.Timedelta) -> str:
    """Hours, minutes and seconds, as in -30:05:00.25."""
    parts = abs(duration).components
    sign = "-" if duration < pd.Timedelta(0) else ""
    clock = f"{24 * parts.days + parts.hours:02}:{parts.minutes:02}:{parts.seconds:02}"
    fraction = f".{parts.milliseconds:03}{parts.microseconds:03}{parts.nanoseconds:03}"
    return sign + clock + fraction.rstrip("0").rstrip(".")


def _get_max_unit_length(encoding: TimeEncoding) -> int:
    return encoding.unit if isinstance(encoding.unit, int) else 366 * _DAY


def _decode_values(values: np.ndarray, encoding: TimeEncoding) -> np.ndarray:
    epoch = np.datetime64(encoding.epoch, "us")
    whole = np.floor(values).astype(np.int64)
    if encoding.unit == "week":  # every year has 52, and the last is longer
        years, weeks = np.divmod(whole, 52)
        starts = epoch.astype("M8[Y]") + years.astype("m8[Y]")
        return starts.astype("M8[us]") + weeks * np.timedelta64(7, "D")
    if isinstance(encoding.unit, str):
        months = whole * _MONTHS_PER_PERIOD[encoding.unit]
        return (epoch.astype("M8[M]") + months.astype("m8[M]")).astype("M8[us]")
    fraction = np.rint((values - whole) * encoding.unit).astype(np.int64)
    elapsed = (whole * encoding.unit + fraction).astype("m8[us]")
    if encoding.kind == "duration":
        return elapsed
    if encoding.counts_leap_seconds:
        second = np.timedelta64(1, "s")
        ends = _LEAP_SECOND_ENDS + np.arange(1, len(_LEAP_SECOND_ENDS) + 1) * second
        elapsed -= np.searchsorted(ends, epoch + elapsed, "right") * second
    return epoch + elapsed
