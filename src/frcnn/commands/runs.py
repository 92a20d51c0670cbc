"""frcnn runs"""

from pathlib import Path
from typing import Any

from frcnn import shell, terminal
from frcnn.config.job import Job
from frcnn.config.settings import RunsSettings
from frcnn.errors import UserError

HELP = """
List the runs with their data, state, validation scores, time and size, and the settings that differ between them.
On each dataset the best comes first.

Examples:
  frcnn runs
  frcnn runs runs_dir=experiments out=runs.csv

Keys:
  runs_dir    where to look (default: runs)
  out         also save the table as this CSV file
  overwrite   true lets it replace a file that frcnn did not write
"""


def run(job: Job[RunsSettings]) -> list[dict[str, Any]]:
    from frcnn.runs import listing
    from frcnn.runs.finding import search
    from frcnn.runs.outputs import OutputFolder, output_file

    settings, runs_dir = job.settings, Path(job.settings.runs_dir)
    if not runs_dir.is_dir():
        raise UserError(
            f"runs_dir: {runs_dir.absolute()} is not a folder.\n"
            "Give runs_dir=FOLDER if the runs lie elsewhere; `frcnn train` starts one."
        )
    rows = listing.ranked_rows(listing.saved_runs(runs_dir))
    if rows:
        terminal.say(f"{listing.table(rows)}\n\n{listing.legend(rows)}")
    else:
        terminal.say(f"There is no run under {runs_dir.absolute()}. `frcnn train` starts one.")
    if newest := search(runs_dir, {}).found:
        terminal.say(f"ckpt_path=best and ckpt_path=last mean the newest run, {shell.short_path(newest)}.")
    if settings.out is not None:
        file = output_file(settings.out, Path("runs.csv"))
        OutputFolder(file.parent, overwrite=settings.overwrite).write(file, listing.as_csv(rows))
        terminal.say(f"Wrote {shell.short_path(file)}")
    return rows
