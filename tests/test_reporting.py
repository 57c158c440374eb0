import base64
import itertools
import json
import re
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import foresail
from foresail import UsageError
from foresail.cli import main
from foresail.reporting.groups import read_groups
from foresail.reporting.statistics import (
    compute_interquartile_mean,
    compute_median_interval,
    describe_scores,
)
from foresail.runs.layout import read_json

STORED_RUN = Path(__file__).parent / "stored/format-1/ppo"
HOSTILE = "<script>alert(1)</script> $\\frac$ \x1b[2J"


@pytest.fixture
def write_run(tmp_path):
    """Return a function that writes a run whose final score is its seed, and that is mid-line."""
    counter = itertools.count()

    def write(seed, name=None, **changes):
        data = read_json(STORED_RUN)
        data["options"]["seed"] = seed
        for key, value in changes.items():
            data[key] = (data[key] or {}) | value if isinstance(value, dict) else value
        directory = tmp_path / "runs" / (name or str(next(counter)))
        directory.mkdir(parents=True)
        (directory / "run.json").write_text(json.dumps(data))
        rows = [{"step": n, "seconds": n, "eval_return": seed * n / 16} for n in (8, 16)]
        lines = [*map(json.dumps, rows), '{"st']
        (directory / "metrics.jsonl").write_text("\n".join(lines))
        return directory

    return write


def render_page(tmp_path):
    """Return the report's HTML, and the SVG text of its figures."""
    page = foresail.report(tmp_path / "runs", tmp_path / "page.html").read_text("utf-8")
    pattern = r'src="data:image/svg\+xml;base64,([^"]*)"'
    figures = [base64.b64decode(data).decode() for data in re.findall(pattern, page)]
    page = re.sub(pattern, "", page)
    assert figures and "src=" not in page and "href=" not in page
    return page, "".join(figures)


def get_group_sizes(tmp_path):
    return sorted(len(group.runs) for group in read_groups([tmp_path / "runs"])[0])


def test_the_interquartile_mean_of_a_worked_example():
    scores = np.array([-100.0, 0, 1, 2, 3, 6, 7, 900])
    assert compute_interquartile_mean(scores) == (1 + 2 + 3 + 6) / 4


@pytest.mark.parametrize("seed_count", [2, 3, 5, 6, 7, 9, 12, 17, 30])
def test_an_interval_covers_the_median_95_percent_of_the_time(seed_count):
    generator, shape = np.random.default_rng(0), (seed_count, 20_000)
    normal, has_failed = generator.normal(size=shape), generator.random(shape) < 0.3
    # With 30% of seeds far below, the median is the 2/7 quantile of the others: -0.566.
    for scores, median in [(normal, 0), (np.exp(normal), 1), (normal - 99 * has_failed, -0.566)]:
        if seed_count < 6:
            assert compute_median_interval(scores) is None
        else:
            low, high = compute_median_interval(scores)
            assert 0.945 < np.mean((low <= median) & (median <= high)) < 0.99


def test_few_seeds_are_listed_without_an_interval():
    assert describe_scores([1, 2, 6]) == "interquartile mean 3 (each seed: 1, 2, 6)"
    assert describe_scores(range(6)).endswith("2.5, 95% interval of the median 0 to 5")


def test_the_page_groups_seeds_and_escapes_text(write_run, tmp_path):
    for seed in range(9):
        write_run(seed, env=HOSTILE, settings={"memory": HOSTILE if seed > 2 else "München 東京"})
    page, figures = render_page(tmp_path)
    assert "&lt;script&gt;" in page and not re.search("<script|\x1b", page + figures)
    assert "<td>1</td><td>0; 1; 2</td><td>3</td>" in page and "median: 3 to 8" in page
    assert "memory=München 東京" in page and "memory=München 東京</text>" in figures
    assert "gamma" not in page


@pytest.mark.parametrize(
    "change",
    [
        {"env": "Other-v0", "env_identity": None},
        {"env_identity": {"name": "Arm", "file": "/other/arm.py"}},
        {"settings": {"gamma": 0.5}},
        {"options": {"eval_episodes": 1}},
        {"options": {"env_kwargs": {"mass": 2}}},
        {"spaces": {"observations": []}},
        {"preprocessing": {"stack_num": 2}},
    ],
)
def test_runs_are_pooled_only_if_they_differ_in_the_seed_alone(change, write_run, tmp_path):
    base = {"env": None, "env_identity": {"name": "Arm", "file": "/arm.py"}}
    for seed in range(3):
        write_run(seed, **(base | change if seed else base))
    assert get_group_sizes(tmp_path) == [1, 2]


@pytest.mark.parametrize(
    "opaque",
    [{"env": None, "env_identity": None}, {"settings": {"encoder": {"python_object": "MLP"}}}],
)
def test_runs_with_unidentified_objects_are_pooled_only_as_sibling_seeds(
    opaque, write_run, tmp_path
):
    for seed, name in enumerate(["a", "b", "c/seed-0", "c/seed-1"]):
        write_run(seed, name, **opaque)
    assert get_group_sizes(tmp_path) == [1, 1, 2]


def test_a_copy_is_skipped_and_a_repeated_seed_is_not_pooled(write_run, tmp_path):
    shutil.copytree(write_run(1), tmp_path / "runs/copy")
    (write_run(1) / "metrics.jsonl").write_text("")
    assert get_group_sizes(tmp_path) == [1, 1]
    page, _ = render_page(tmp_path)
    assert "which is a copy of" in page and "<td>ppo (1)</td><td>none yet" in page


def test_only_differing_env_kwargs_are_shown(write_run, tmp_path):
    for mass in (1, 2):
        robot = {"mass": mass, "login": "hunter2", "hosts": [{"id": "hunter3", "port": mass}]}
        keywords = {"api_key": "hunter4", "token": f"hunter{mass}", "robot": robot}
        write_run(0, options={"env_kwargs": keywords})
    page, figures = render_page(tmp_path)
    assert "env_kwargs.robot.mass" in page and not re.search("hunter|api_key", page + figures)


@pytest.mark.parametrize("text", [b"{", b"[]", b'{"format": 3}', b'{"hunter2\xff": 1}'])
def test_a_corrupt_run_is_skipped_with_a_message(text, write_run, tmp_path, caplog):
    (write_run(1, "bad\x1b") / "run.json").write_bytes(text)
    with pytest.raises(UsageError, match="intact"):
        foresail.report(tmp_path / "runs")
    write_run(2)
    assert get_group_sizes(tmp_path) == [1]
    assert "bad\\x1b, which is unreadable" in caplog.text
    assert "hunter2" not in str(read_groups([tmp_path / "runs"])[1])


def test_several_sweeps_of_one_parameter_and_one_without_a_range(write_run, tmp_path):
    (directory := write_run(0) / "sweeps").mkdir()
    points = [{"value": value, "mean_return": 1} for value in (1, 2)]
    sweep = {"parameter": "mass", "mode": "scale", "log": False, "points": points}
    for seed, training_range in enumerate([None, [1, 2], "corrupt"]):
        data = sweep | {"range": training_range, "options": {"seed": seed}}
        (directory / f"{seed}.json").write_text(json.dumps(data))
    page, figures = render_page(tmp_path)
    assert "2.json, which is corrupt" in page
    assert all(x in figures for x in ("seed=0", "seed=1", "fixed in training", "grey: trained"))


def test_memory_is_a_small_multiple_of_the_metrics_file(write_run, tmp_path):
    path = write_run(0) / "metrics.jsonl"
    render_page(tmp_path)  # Imports and font caches are not counted.
    row = dict.fromkeys(["eval_return", "seconds", "updates", "episode_return"], 1 / 3)
    path.write_text("".join(f"{json.dumps(row | {'step': n})}\n" for n in range(10_000)))
    tracemalloc.start()
    render_page(tmp_path)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 3 * path.stat().st_size


@pytest.mark.parametrize("suffix", ["html", "png"])
def test_a_failed_write_keeps_the_old_file(suffix, write_run, tmp_path, monkeypatch, capsys):
    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    (path := tmp_path / f"a.{suffix}").write_text("old")
    monkeypatch.setattr("os.fsync", raise_disk_full)
    assert main(["report", str(write_run(0)), "--out", str(path)]) == 1
    assert path.read_text() == "old" and capsys.readouterr().err.count("\n") == 1


def test_an_image_has_the_main_figure_alone(write_run, tmp_path):
    run = write_run(0)
    assert Image.open(foresail.report(run, tmp_path / "a.png")).width > 800
    assert b"<svg" in foresail.report([run], tmp_path / "a.svg").read_bytes()
    with pytest.raises(UsageError, match=r"\.html, \.png or \.svg"):
        foresail.report(run, tmp_path / "a.doc")
    with pytest.raises(UsageError, match="holds no run"):
        foresail.report(tmp_path / "missing")


def test_a_report_does_not_import_jax():
    code = "import sys, foresail.reporting.report; assert 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
