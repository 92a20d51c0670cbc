"""An epoch of faster-rcnn.pytorch shows each image twice, once mirrored, so it is two of ours."""

PASSES = 2
DEFAULT_EPOCHS, DEFAULT_DECAY_STEP = 20, 5


def milestones(*, first_epoch: int, last_epoch: int, decay_step: int) -> list[int]:
    """After how many of our epochs the rate drops, within a span of theirs, which count from 1."""
    return [PASSES * (epoch - 1) for epoch in range(first_epoch, last_epoch + 1) if epoch % (decay_step + 1) == 0]
