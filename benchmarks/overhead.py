"""What loading, Lightning and logging add to a step of `frcnn train`. Arguments are that command's KEY=VALUE.

Both times come from the same steps, so a noisy machine cannot favour either: the bare step runs from the call of the
model to the end of the optimiser's step, the whole one from one such end to the next.
"""

import sys
import tempfile
import time
from unittest.mock import patch

import numpy as np
from torch.optim.optimizer import register_optimizer_step_post_hook

from frcnn import cli
from frcnn.model.detector import FasterRCNN


def main() -> None:
    if "--help" in sys.argv:
        sys.exit(__doc__)
    starts, ends, losses = [], [], FasterRCNN.losses

    def timed_losses(*arguments: object) -> object:
        starts.append(time.perf_counter())
        return losses(*arguments)

    register_optimizer_step_post_hook(lambda *_: ends.append(time.perf_counter()))
    with tempfile.TemporaryDirectory() as runs, patch.object(FasterRCNN, "losses", timed_losses):
        length = ["trainer.max_epochs=2", "trainer.limit_val_batches=0"]
        if status := cli.main(["train", *length, "trainer.accelerator=cpu", f"runs_dir={runs}", *sys.argv[1:]]):
            sys.exit(status)
    for epoch, (start, end) in enumerate(zip(*(np.split(np.array(times), 2) for times in (starts, ends)), strict=True)):
        bare, extra = (end - start)[3:].mean(), (start[1:] - end[:-1])[2:].mean()
        print(f"epoch {epoch + 1}: bare step {1e3 * bare:.0f} ms, plus {1e3 * extra:.1f} ms = {extra / bare:.1%}")


if __name__ == "__main__":
    main()
