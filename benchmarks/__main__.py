"""The command behind `make bench`."""

import json
import os
import tempfile
from pathlib import Path

import click

from benchmarks import checkpoints, report
from benchmarks.contenders import CONTENDERS
from benchmarks.rig import HERE, rig_in
from benchmarks.scale import MEASUREMENTS
from benchmarks.transfers import TARGETS, measure_cell

RESULTS = HERE / "results.json"
CELLS = [*TARGETS, *checkpoints.SIZES, *MEASUREMENTS]


@click.command()
@click.argument("cells", nargs=-1, type=click.Choice(CELLS))
@click.option("--rounds", type=click.IntRange(1), default=3)
@click.option("--only", multiple=True, type=click.Choice(CONTENDERS), help="Records nothing.")
def main(cells, rounds, only):
    """Measure CELLS, or all of them, and rewrite their figures in the manual."""
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    with tempfile.TemporaryDirectory() as folder, rig_in(Path(folder)) as rig:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            del os.environ[name]
        os.environ.update(rig.environment("loopback"))
        for cell in cells or CELLS:
            if cell in TARGETS:
                results[cell] = measure_cell(rig, cell, rounds, list(only or CONTENDERS))
            elif cell in checkpoints.SIZES:
                results[cell] = checkpoints.measure_cell(rig, cell, with_peer=not only)
            else:
                results[cell] = list(MEASUREMENTS[cell](rig, rounds))
                print(*(" | ".join(report.limit_row(row)) for row in results[cell]), sep="\n")
            if not only:
                RESULTS.write_text(json.dumps(results, indent=1) + "\n")
                report.write(results)


main()
