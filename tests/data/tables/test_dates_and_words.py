"""Dates, text and many categories as features, and rows that are left out."""

import datetime
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from making import people, write_table

import forebay as fb
from forebay.data.tables import dates
from forebay.data.tables.schema import CALENDAR_ENTRIES
from forebay.errors import DataError, ForebayWarning

DAYS = pd.date_range("2020-01-03", periods=60, freq="9D")
SPELLINGS = ["%Y/%m/%d", "%d.%m.%Y", "%m/%d/%y", "%d-%b-%y", "%B %d, %Y", "%a, %d %b %Y", "%Y%m%d"]


def features(data):
    return np.array([x for x, _ in data])


def packed(tmp_path, name, days, **options):
    frame = pd.DataFrame({"day": days, "y": np.arange(len(days)) % 2})
    frame.to_csv(path := tmp_path / f"{name}.csv", index=False)
    return fb.pack(path, tmp_path / f"{name}.fb", **options or {"target": "y"})


@given(
    st.datetimes(datetime.datetime(1970, 1, 1), datetime.datetime(2068, 1, 1)),
    st.sampled_from(["%Y-%m-%d", *SPELLINGS]),
    st.sampled_from(["T%H:%M:%SZ", " %H:%M:%S.000+02:00", " %I:%M:%S %p"]),
)
def test_any_spelling_gives_the_days_since_1970(time, date, clock):
    found = dates.as_days(pa.array([time.strftime(date + clock)]))[int(date.startswith("%m"))]
    since = time.replace(microsecond=0) - datetime.datetime(1970, 1, 1)
    assert found[0] == pytest.approx(since / datetime.timedelta(1), abs=1e-8)
    assert dates.phase(found, "week") == time.weekday()
    assert dates.phase(found, "month") == time.day - 1


def test_what_only_looks_like_a_date_is_none():
    cells = ["2021-02-29", "13/13/2020", "2020-01-01 25:00", "1.2.3", "marble 5, 2020", "NA"]
    assert str(dates.as_days(pa.array(cells)).tolist()) == str([[np.inf] * 5 + [np.nan]] * 2)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_dates_give_the_same_features_however_they_are_spelled(spelling, tmp_path):
    typed = fb.pack(pd.DataFrame({"day": DAYS, "y": np.arange(60) % 2}), tmp_path / "a", target="y")
    assert features(typed).shape == (60, 1 + 26 + 33 + 9)
    assert np.array_equal(features(packed(tmp_path, "b", DAYS.strftime(spelling))), features(typed))
    other = packed(tmp_path, "c", DAYS.strftime(spelling), like=typed)
    assert np.array_equal(features(other), features(typed))


def test_the_order_of_day_and_month_is_never_guessed(tmp_path):
    early = DAYS[DAYS.day <= 12]
    with pytest.raises(DataError, match=r"line 2, column day.*day or the month first"):
        packed(tmp_path, "a", np.repeat(early.strftime("%d/%m/%Y"), 3))
    with pytest.raises(DataError, match="day or the month first"):
        packed(tmp_path, "c", early.strftime("%d/%m/%Y"), like=packed(tmp_path, "b", DAYS))
    known = packed(tmp_path, "d", DAYS.strftime("%d/%m/%Y"))
    found = packed(tmp_path, "e", early.strftime("%d/%m/%Y"), like=known)
    assert np.array_equal(features(found), features(known)[DAYS.day <= 12])
    with pytest.raises(DataError, match="the other dates were day-first"):
        packed(tmp_path, "f", DAYS.strftime("%m/%d/%Y"), like=known)


def test_a_word_among_dates_is_refused_or_skipped(tmp_path):
    for words in (1, 60):
        with pytest.raises(DataError, match="line 62, column day: 'soon' is not a date"):
            packed(tmp_path, "a", [*DAYS.astype(str), *["soon"] * words])
    with pytest.warns(ForebayWarning, match="Left out 1 bad sample"):
        found = packed(tmp_path, "a", [*DAYS.astype(str), "soon"], target="y", on_error="skip")
    assert np.array_equal(features(found), features(packed(tmp_path, "b", DAYS.astype(str))))


def test_any_model_gets_words_and_many_categories_as_zeros_and_ones(tmp_path):
    rows = np.arange(2400)
    notes = [f"{['Red', 'Blue'][row % 2]} item, code x{row}" for row in rows]
    columns = {"shop": [f"s{row % 600}" for row in rows], "note": notes, "y": rows % 2}
    frame = pd.DataFrame(columns | {"code": [f"c{row * 7919:x}" for row in rows]})
    x = features(data := fb.pack(frame, tmp_path / "a", target="y"))
    assert (x.shape[1], set(x.ravel()), set(x[:, :501].sum(1))) == (501 + 256, {0, 1}, {1})
    assert (x[::2, 501:].all(0).sum(), x[:, 501:].all(0).sum()) == (3, 2)
    shouted = fb.pack(frame.assign(note=frame.note.str.upper()), tmp_path / "b", like=data)
    assert np.array_equal(features(shouted), x)


def test_bad_rows_are_left_out_and_listed_and_shape_nothing(tmp_path):
    rows = people(300)
    clean = fb.pack(write_table(tmp_path / "clean.csv", rows), tmp_path / "clean", target="rich")
    rows[5:5] = [["q1", "old", 9.9, "spy", "no"], ["q2", 30], ["q3", 1, 2, 3, 4, 5]]
    table = write_table(tmp_path / "t.csv", rows)
    with pytest.raises(DataError, match=r'(?s)line 7 has 2 cells.*on_error="skip"'):
        fb.pack(table, tmp_path / "a", target="rich")
    with pytest.warns(ForebayWarning, match="Left out 3 bad samples"):
        found = fb.pack(table, tmp_path / "a", target="rich", on_error="skip")
    assert np.array_equal(features(found), features(clean))
    listed = list(map(json.loads, (tmp_path / "a/skipped.jsonl").read_text().splitlines()))
    assert [line["key"].rpartition(" ")[2] for line in listed] == ["6", "7", "8"]
    assert "'old' is not a number" in listed[0]["reason"]
    write_table(table, [*rows, ["q4", 30, 1.7, "cook", "maybe"]])
    with pytest.raises(DataError, match="4 bad samples"):
        fb.pack(table, tmp_path / "b", like=clean, on_error="skip", max_errors=3)


def test_booleans_in_a_data_frame_are_the_labels_of_its_csv(tmp_path):
    frame = pd.DataFrame({"x": np.arange(20) / 7, "y": np.arange(20) % 3 == 0})
    frame.to_csv(tmp_path / "t.csv", index=False)
    first = fb.pack(tmp_path / "t.csv", tmp_path / "csv.fb", target="y")
    again = fb.pack(frame, tmp_path / "frame.fb", like=first)
    assert [int(y) for _, y in again] == [int(y) for _, y in first] == frame.y.astype(int).tolist()


def test_holidays_have_the_same_entry_of_the_calendar_in_every_year(tmp_path):
    cells = ["2019-12-25", "2023-12-25 18:00", "2019-11-28", "2023-11-23", "2023-11-28", ""]
    entries = dates.calendar(dates.as_days(pa.array(cells))[0])
    assert entries[:2, 0].tolist() == [366, 366]
    assert entries[2:, 1].tolist() == [747, 747, 745, 0]
    short, long = (
        packed(tmp_path, f"{step}", pd.date_range("2020-01-03", periods=3700, freq=f"{step}h"))
        for step in (7, 8)
    )
    assert (features(long)[:, -CALENDAR_ENTRIES:].sum(axis=1) == 2).all()
    assert features(short).shape[1] < CALENDAR_ENTRIES
