"""Checkpoints and command lines of jwyang/faster-rcnn.pytorch."""
