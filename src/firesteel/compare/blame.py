"""Which graph break, rule or fault is to blame for the time that a step spends uncompiled."""

from collections import defaultdict
from collections.abc import Sequence

from firesteel.compare.tracing import Frame, Inside
from firesteel.reporting.measured import Spent, Work
from firesteel.reporting.records import Place, Records, place_of


class Blame:
    """A record is known by its place."""

    def __init__(self, records: Records) -> None:
        self._left_out = {place_of(each) for each in (*records.eager_by_design, *records.fallbacks)}
        self._for_good = set(map(place_of, records.uncompiled))
        self._at_line = {at: at for at in (*self._left_out, *map(place_of, records.custom_ops))}
        # By file, each line at which a function is split, with the record behind that.
        self._splits: dict[str | None, list[tuple[int, Place]]] = defaultdict(list)
        for file, line in self._left_out:
            self._splits[file].append((line or 0, (file, line)))
        for each in records.graph_breaks:
            self._at_line |= dict.fromkeys([place_of(each), *each.stack[-1:]], place_of(each))
            for file, line in each.stack:
                self._splits[file].append((line or 0, place_of(each)))

    def __call__(self, frames: Sequence[Frame], spent: Spent) -> Place | None:
        if frames[0].inside is Inside.GRAPH:
            is_left_to_aten = spent.work is Work.LIBRARY and spent.place in self._left_out
            return spent.place if is_left_to_aten else None
        if spent.work in (Work.HEAVY, Work.LIBRARY):
            return None
        return next(filter(None, map(self._of_frame, frames)), None)

    def _of_frame(self, frame: Frame) -> Place | None:
        """A record at its very line; else one that costs its whole function; else the nearest."""
        if frame.place in self._at_line:
            return self._at_line[frame.place]
        file, running = frame.place
        ranked = (
            (record not in self._for_good, abs(line - (running or 0)), record)
            for line, record in self._splits[file]
            if line in frame.lines
        )
        return min(ranked, key=lambda each: each[:2], default=[None])[-1]
