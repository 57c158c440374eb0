"""Tables and Minari directories become the same rows, or an error that names the cause."""

import datetime

import h5py
import numpy as np
import polars as pl
import pytest
from gymnasium import spaces
from tiny import Counter, Scripted, Tank, pump_four

import foresail
from foresail import Spec, UsageError
from foresail.data.columns import Columns
from foresail.data.dataset import read_logs
from foresail.data.log import make_storage

SPEC = Spec.of(Tank.observation_space, Tank.action_space)
COLUMNS = {"time": "Time", "observation": ["Room (°C)", "Price"], "action": ["Heater W"]}
COLUMNS["reward_expression"] = '-"Price" * "Heater W"'
HEADER = "Time,Room (°C),Price,Heater W"
START = datetime.datetime(2026, 1, 13, 23, 30)
ROWS = [(0, 20.5, 2, 1), (15, 21, 2, 2.5), (30, 22, 3, 10), (90, 23, 1, 0), (105, 24, 1, 5)]


def format_rows(time_format="%Y-%m-%d %H:%M:%S"):
    times = [(START + datetime.timedelta(minutes=row[0])).strftime(time_format) for row in ROWS]
    return [",".join(map(str, [time, *row[1:]])) for time, row in zip(times, ROWS, strict=True)]


CLEAN = "\n".join([HEADER, *format_rows()]) + "\n"


def read_text(tmp_path, text, spec=SPEC, **changes):
    path = tmp_path / "log [1].csv"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_logs([path], Columns.of(COLUMNS | changes), spec)


def test_a_gap_ends_an_episode_and_rewards_arrive_one_row_later(tmp_path):
    rows = make_storage(read_text(tmp_path, CLEAN), SPEC).rows
    assert rows.timestep.first[:, 0].tolist() == [1, 0, 0, 1, 0]
    assert rows.timestep.truncated[:, 0].tolist() == [0, 0, 1, 0, 1]
    assert not rows.timestep.terminated.any()
    assert rows.timestep.reward[:, 0].tolist() == [0, -2, -5, 0, 0]
    assert rows.action[[0, 1, 3], 0, 0].tolist() == pytest.approx([-0.8, -0.5, -1])
    assert rows.episode_start[:, 0].tolist() == [0, 0, 0, 3, 3]


VARIANTS = {
    "byte-order mark": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "spaces": CLEAN.replace(",", " , "),
    "quotes": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    "empty rows": CLEAN.replace("\n", "\n\n,,,\n"),
    "title": '\ufeffExport, 5" pipe, of, the, plant, history\n\n' + CLEAN,
    "newest first": "\n".join([HEADER, *format_rows()[::-1]]),
    **{
        spelling: "\n".join([HEADER, *format_rows(spelling)])
        for spelling in (
            *("%d.%m.%Y %H:%M", "%m/%d/%Y %I:%M:%S %p", "%d/%m/%y %H:%M", "%d-%b-%Y %H:%M:%S"),
            *("%Y-%m-%dT%H:%M:%S.000Z", "%Y-%m-%dT%H:%M:%S+01:00", "%s"),
        )
    },
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_file_as_people_save_it_reads_like_a_clean_one(name, tmp_path):
    np.testing.assert_equal(read_text(tmp_path, VARIANTS[name]), read_text(tmp_path, CLEAN))


def test_parquet_reads_like_csv(tmp_path):
    pl.read_csv(CLEAN.encode(), try_parse_dates=True).write_parquet(tmp_path / "log.parquet")
    log = read_logs([tmp_path / "log.parquet"], Columns.of(COLUMNS), SPEC)
    np.testing.assert_equal(log, read_text(tmp_path, CLEAN))


AMBIGUOUS_DATES = [
    HEADER,
    *(f"{x}/2026,1,1,1" for x in ("01/01", "02/01", "03/01", "03/02", "04/02")),
]
AMBIGUOUS_DATES += ["04/03/2026,1,1,1", "04/04/2026,1,1,1"]


@pytest.mark.parametrize(
    ("text", "changes", "message"),
    [
        (
            "Title\n\n"
            + CLEAN.replace("\n2026-01-13 23:45", "\n\n2026-01-13 23:45").replace("21,", "Bad,"),
            {},
            r"row 6, column 'Room \(°C\)' holds 'Bad'",
        ),
        (CLEAN.replace("22,3", "22,"), {}, "row 4, column 'Price' is empty"),
        (
            CLEAN.replace("2.5", "12"),
            {},
            "row 3, column 'Heater W' holds '12', not an action from 0 to 10",
        ),
        (CLEAN.replace("2026-01-14 01:00:00", "noon"), {}, "row 5, column 'Time' holds 'noon'"),
        (CLEAN.replace(",", ";").replace("2.5", "2,5"), {}, "decimal mark is ambiguous"),
        ("\n".join(AMBIGUOUS_DATES), {}, "day or the month first"),
        (CLEAN.encode("cp1252"), {}, "not UTF-8"),
        (CLEAN.encode("utf-16"), {}, "not UTF-8"),
        (CLEAN.replace("Price", "Prize"), {}, "Unknown column 'Price'. Did you mean 'Prize'"),
        (CLEAN.replace("Time", "Price"), {}, "several columns named 'Price'"),
        (CLEAN, {"observation": ["Price"]}, "1 observation column"),
        (CLEAN, {"reward_expression": "1 +"}, "not an SQL expression"),
        (CLEAN, {"reward_expression": '1 / "Heater W"'}, "row 5.*finite reward"),
        (CLEAN, {"reward_expression": None}, "needs reward"),
        (CLEAN, {"episode": "Room (°C)"}, "no two consecutive rows"),
        (HEADER, {}, "0 row"),
        ("", {}, "is empty"),
    ],
    ids=lambda value: value[-20:] if isinstance(value, str) else "",
)
def test_a_bad_table_names_the_cause(text, changes, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        read_text(tmp_path, text, **changes)


@pytest.mark.parametrize("name", ["log.csv", "log.parquet"])
def test_a_recording_reads_back_with_its_endings_masks_and_durations(name, tmp_path):
    path = foresail.record_dataset(Counter, 7, tmp_path / name, controller=lambda observation: 0)
    spec = Spec.of(Counter.observation_space, Counter.action_space)
    timestep = make_storage(read_logs([path], None, spec), spec).rows.timestep
    assert timestep.reward[:, 0].tolist() == [0, 1, 2, 3, 0, 1, 2, 3, 0, 1]
    assert np.flatnonzero(timestep.terminated).tolist() == [7]
    assert np.flatnonzero(timestep.truncated).tolist() == [3, 9]
    assert np.flatnonzero(timestep.duration == 2).tolist() == [2, 6]
    assert np.flatnonzero(~timestep.action_mask[:, 0, 1]).tolist() == [2, 6]


def test_a_recording_holds_the_noisy_action_that_was_taken(tmp_path):
    path = foresail.record_dataset(
        Tank, 800, tmp_path / "a.csv", controller=pump_four, action_noise=0.2
    )
    table = pl.read_csv(path).drop_nulls()
    assert len(table) == 800
    assert table["action_0"].std() == pytest.approx(1.0, abs=0.1)
    np.testing.assert_allclose(table["reward"], -abs(table["action_0"] - 6), atol=1e-5)
    assert (table["cost"] == (table["action_0"] > 5)).all()
    with pytest.raises(UsageError, match="would overwrite"):
        foresail.record_dataset(Tank, 1, path, controller=pump_four)


def test_a_controller_class_is_made_for_each_episode(tmp_path):
    class Ramp:
        pump = 0

        def __call__(self, observation):
            self.pump += 1
            return self.pump

    table = pl.read_csv(foresail.record_dataset(Tank, 6, tmp_path / "a.csv", controller=Ramp))
    assert table["action_0"].drop_nulls().to_list() == pytest.approx([1, 2, 3, 4, 1, 2])


def test_a_failed_recording_keeps_its_steps(tmp_path):
    env = Scripted(Tank(), 3, lambda observation, *rest: (observation * np.nan, *rest))
    with pytest.raises(foresail.RunError, match="NaN"):
        foresail.record_dataset(env, 9, tmp_path / "a.csv", controller=pump_four)
    assert read_logs([tmp_path / "a.csv"], None, SPEC).is_last.tolist() == [0, 0, 1]
    with pytest.raises(foresail.RunError, match=r"controller returned \[1, 2\]"):
        foresail.record_dataset(Tank, 9, tmp_path / "b.csv", controller=lambda observation: [1, 2])


def test_both_minari_layouts_give_the_same_log(tmp_path):
    space = spaces.Dict({"a": spaces.Box(0, 9, (2,)), "b": spaces.Tuple([spaces.Discrete(3)])})
    spec, pairs = Spec.of(space, Tank.action_space), np.float32([[1, 2], [3, 4], [5, 6]])
    (tmp_path / "hdf5/data").mkdir(parents=True)
    with h5py.File(tmp_path / "hdf5/data/main_data.hdf5", "w") as file:
        arrays = {"observations/a": pairs, "observations/b/_index_0": [0, 1, 2]}
        arrays |= {"actions": [[7.0], [8.0]], "rewards": [0.5, 1.5], "terminations": [False, True]}
        file.update({f"episode_0/{name}": values for name, values in arrays.items()})
    (tmp_path / "arrow/data/0").mkdir(parents=True)
    observations = pl.DataFrame({"a": pairs, "b": [{"0": i} for i in range(3)]}).to_struct()
    columns = {"observations": observations, "actions": np.float32([[7], [8], [0]])}
    columns |= {"rewards": [0.5, 1.5, 0], "terminations": [False, True, False]}
    pl.DataFrame(columns).write_ipc(tmp_path / "arrow/data/0/part-0.arrow")
    logs = [read_logs([tmp_path / name], None, spec) for name in ("hdf5", "arrow")]
    np.testing.assert_equal(*logs)
    assert logs[0].observation.tolist() == [[1, 2, 0], [3, 4, 1], [5, 6, 2]]
    assert logs[0].terminated.tolist() == [0, 0, 1]
    with pytest.raises(UsageError, match="does not fit"):
        read_logs([tmp_path / "arrow"], None, SPEC)
