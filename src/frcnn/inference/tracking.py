"""Following objects from frame to frame, with ByteTrack (Zhang et al., 2022) from the `trackers` package."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from frcnn.errors import import_extra
from frcnn.inference.prediction import Prediction

_UNCONFIRMED = -1  # ByteTrack's id for what it has seen in one frame only
_LOST_SECONDS, _LOST_FRAMES = 2.0, 3  # an object keeps its id while it is unseen for either
_WEAK_SCORE = 0.1  # below which the paper takes a box for background


class Tracker:
    """Gives each detection an id that is unique among all sources. Classes play no part, since they flicker.

    `thresholds` are by label. A weaker box, down to `weak_thresholds`, keeps its object's track going. It starts no
    track, and is not passed on.
    """

    def __init__(self, thresholds: Tensor) -> None:
        self._trackers, self._thresholds = import_extra("trackers", extra="track"), thresholds
        self.weak_thresholds = (thresholds / 2).clamp(max=_WEAK_SCORE).where(thresholds.isfinite(), thresholds)
        self._fresh: Iterator[int] = itertools.count(1)
        self._begin(None)

    def __call__(self, found: Prediction) -> Prediction:
        if found.source != self._source:
            self._begin(found.source)
        is_strong = (found.scores.double() >= self._thresholds[found.labels]).numpy()
        strong = found[is_strong]
        ids = [next(self._fresh) for _ in strong.names] if found.time is None else self._follow(found, is_strong)
        return replace(strong, ids=torch.tensor(ids, dtype=torch.int64))

    def _begin(self, source: str | None) -> None:
        self._tracker = self._trackers.ByteTrackTracker(track_activation_threshold=0.5, high_conf_det_threshold=0.5)
        self._source, self._time = source, -1.0
        self._ids: dict[Any, int] = {}  # of each of the tracker's tracks

    def _follow(self, found: Prediction, is_strong: np.ndarray) -> list[int]:
        """The ids of the strong detections."""
        gap = max((found.time or 0.0) - self._time, 1e-3)  # a live source's frames may arrive together
        self._time += gap
        self._tracker.maximum_time_without_update = max(_LOST_SECONDS, _LOST_FRAMES * gap)
        detections = found.to_supervision()
        detections.confidence = is_strong.astype(float)  # ByteTrack has one threshold, and we have one a class
        detections["row"] = np.arange(len(found))
        tracked = self._tracker.update(detections, timestamp=self._time)

        # ByteTrack names a track in its second frame. Ours are named in the first, when they come in the order of
        # the detections that started them.
        self._ids = {track: self._ids.get(track) or next(self._fresh) for track in self._tracker.tracks}
        confirmed = {track.tracker_id: ours for track, ours in self._ids.items()}
        started = (ours for track, ours in self._ids.items() if track.tracker_id == _UNCONFIRMED)
        ids = {
            row: next(started) if theirs == _UNCONFIRMED else confirmed[theirs]
            for row, theirs in zip(tracked.data.get("row", ()), tracked.tracker_id, strict=True)
            if is_strong[row]
        }
        return [ids[row] for row in sorted(ids)]
