"""Long measurements: resumable while they run, and merged into a committed table when they end."""

from pathlib import Path

from filelock import FileLock

from simlens.runtime.shards import Shards
from simlens.runtime.tables import read_table, write_table

FOLDER = Path(__file__).parent / "results"


def scratch(name):
    """Where shards are kept. `name` must change whenever they would."""
    return Shards(Path("runs", "benchmarks", name))


def record(table, key, values):
    """Put a row into results/`table`.csv, in place of any with the same `key`."""
    path, key = FOLDER / f"{table}.csv", {column: str(value) for column, value in key.items()}
    print(key | values, flush=True)
    Path("runs").mkdir(exist_ok=True)
    with FileLock(Path("runs", f"{table}.lock")):
        columns = [*key, *values]
        rows = (
            [{column: row.text(column, "") for column in columns} for row in read_table(path, [])]
            if path.exists()
            else []
        )
        rows = [row for row in rows if not key.items() <= row.items()] + [key | values]
        write_table(path, columns, sorted(rows, key=lambda row: [row[column] for column in key]))
