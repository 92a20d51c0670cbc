"""frcnn doctor"""

from frcnn import terminal
from frcnn.config.composing import compose_job
from frcnn.config.job import Job
from frcnn.config.settings import Section
from frcnn.errors import UserError, require_torchvision

HELP = """
List the versions and devices that frcnn sees, and run a training step on each device.

Usage: frcnn doctor

It needs no data and no network. The exit status is 0 if every device works, and 2 if not.

Examples:
  frcnn doctor
  CUDA_VISIBLE_DEVICES=1 frcnn doctor
"""


def run(job: Job[Section]) -> None:
    from frcnn.hardware import devices

    terminal.say(devices.describe_installation() + "\n")
    require_torchvision()
    model, failed = compose_job("train", {"experiment": "smoke"}).settings.model.plain, []
    for device in devices.all_devices():
        fault = devices.operator_fault(device) or devices.step_fault(device, model)
        verdict = f"FAILS: {fault}" if fault else "a training step and detection work"
        terminal.say(f"{device} ({devices.describe(device)}): {verdict}")
        if fault:
            failed.append(str(device))
        elif device.type == "cuda":
            terminal.say(f"  trainer.precision=auto is {devices.quickest_precision([device])} on it.")
        elif devices.has_bfloat16(device):
            terminal.say("  It has bfloat16, so trainer.precision=bf16-mixed may train faster.")
    _, choice = devices.choose_accelerator("auto", 1)
    terminal.say(f"\ntrainer.accelerator=auto chooses {choice}.\nEvery command and Detector.load use that by default.")
    if failed:
        way_on = "" if "cpu" in failed else " Until then, use trainer.accelerator=cpu."
        raise UserError(
            f"frcnn cannot train on {', '.join(failed)}.\n"
            f"Install builds of torch and torchvision that support this hardware (see pytorch.org).{way_on}"
        )
