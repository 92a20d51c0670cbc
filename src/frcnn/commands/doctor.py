"""frcnn doctor"""

from frcnn.config.composing import compose_job
from frcnn.config.job import Job
from frcnn.config.settings import Section

HELP = """
List the versions and devices that frcnn sees, and run a training step on each device.

Usage: frcnn doctor

It needs no data and no network. The exit status is 0 if every device works, and 2 if not.

Examples:
  frcnn doctor
  CUDA_VISIBLE_DEVICES=1 frcnn doctor
"""


def run(job: Job[Section]) -> None:
    from frcnn.hardware.doctor import examine

    examine(compose_job("train", {"experiment": "smoke"}).settings.model.plain)
