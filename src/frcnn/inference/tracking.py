"""Following objects from frame to frame, with ByteTrack (Zhang et al., 2022) from the `trackers` package."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from frcnn.errors import import_extra
from frcnn.inference.prediction import Prediction

_UNCONFIRMED = -1  # ByteTrack's id for what it has seen in one frame only
_LOST_SECONDS, _LOST_FRAMES = 2.0, 3  # an object keeps its id while it is unseen for either


class Tracker:
    """Gives each detection an id that is unique among all sources. Classes play no part, since they flicker."""

    def __init__(self) -> None:
        self._trackers = import_extra("trackers", extra="track")
        self._fresh: Iterator[int] = itertools.count(1)
        self._begin(None)

    def __call__(self, found: Prediction) -> Prediction:
        if found.source != self._source:
            self._begin(found.source)
        ids = [next(self._fresh) for _ in found.names] if found.time is None else self._followed(found, found.time)
        return replace(found, ids=torch.tensor(ids, dtype=torch.int64))

    def _begin(self, source: str | None) -> None:
        # The detector's threshold has already chosen what is an object.
        self._tracker = self._trackers.ByteTrackTracker(track_activation_threshold=0, high_conf_det_threshold=0)
        self._source, self._time = source, -1.0
        self._ids: dict[Any, int] = {}  # of each of the tracker's tracks

    def _followed(self, found: Prediction, time: float) -> list[int]:
        gap = max(time - self._time, 1e-3)  # a damaged video's times may repeat or run backwards
        self._time += gap
        self._tracker.maximum_time_without_update = max(_LOST_SECONDS, _LOST_FRAMES * gap)
        detections = found.to_supervision()
        detections["row"] = np.arange(len(found))
        tracked = self._tracker.update(detections, timestamp=self._time)

        # ByteTrack names a track in its second frame. Ours are named in the first, when they come in the order of
        # the detections that started them.
        self._ids = {track: self._ids.get(track) or next(self._fresh) for track in self._tracker.tracks}
        confirmed = {track.tracker_id: ours for track, ours in self._ids.items()}
        started = (ours for track, ours in self._ids.items() if track.tracker_id == _UNCONFIRMED)
        ids = [0] * len(found)
        for row, theirs in zip(tracked.data.get("row", ()), tracked.tracker_id, strict=True):
            ids[row] = next(started) if theirs == _UNCONFIRMED else confirmed[theirs]
        return ids
