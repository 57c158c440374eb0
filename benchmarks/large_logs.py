"""The time and the peak memory of loading a historian's CSV export and starting to learn from it.

python benchmarks/large_logs.py ROWS
"""

import resource
import subprocess
import sys
import tempfile
import time

COLUMNS = {
    "time": "Time",
    "observation": ["a", "b", "c"],
    "action": ["u"],
    "action_bounds": [[0, 1]],
}
WRITER = """
import sys, numpy as np, polars as pl
count = int(sys.argv[1])
table = pl.DataFrame(np.random.default_rng(0).random((count, 4)).round(4), ["a", "b", "c", "u"])
times = pl.from_epoch(pl.int_range(count) * 60).dt.strftime("%d.%m.%Y %H:%M")
table.with_columns(Time=times).write_csv(sys.argv[2], separator=";")
"""

if __name__ == "__main__":
    import foresail
    from foresail.core.settings import parse_count

    with tempfile.NamedTemporaryFile(suffix=".csv") as file:
        arguments = [str(parse_count(sys.argv[1])), file.name]
        subprocess.run([sys.executable, "-c", WRITER, *arguments], check=True)
        start, columns = time.process_time(), COLUMNS | {"reward_expression": "-a * u"}
        foresail.train("sac", "none", 0, data=file.name, columns=columns, offline_updates=32)
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{time.process_time() - start:.1f} s of CPU, {megabytes:.0f} MB")
