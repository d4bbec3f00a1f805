"""Count tracked objects, their crossings of lines and their visits to zones."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from PIL import ImageDraw

from darkpy.vision.drawing import Labeller
from darkpy.vision.places import Counting, Line, Point, Zone

if TYPE_CHECKING:
    from darkpy.vision.tracking import Track

# Boxes tremble. A centre has to pass a line, or leave a zone, by this much of its box's shorter
# side before it is taken to be on the other side.
MARGIN = 0.1
COLOUR = 255, 255, 0

type Event = tuple[str, int]  # what happened, and the index of its line or zone
SEEN: Event = "seen", 0


class Counts(NamedTuple):
    """The totals so far. Each Counter is by class name, and `total()` gives its sum."""

    objects: Counter[str]
    crossings: list[dict[str, Counter[str]]]  # for each line: up and down, or left and right
    visits: list[Counter[str]]  # for each zone
    inside: list[int]  # how many are in each zone now


class _Journey:
    """What one object has done. It may do so before it is confirmed, or has its final name."""

    def __init__(self) -> None:
        self.events = Counter([SEEN])
        self.clear_of: dict[int, Point] = {}  # by line: where it last was well to one side
        self.zones: set[int] = set()  # those that it is in

    def move(self, box: Sequence[float], lines: list[Line], zones: list[Zone]) -> None:
        centre, margin = (box[0], box[1]), MARGIN * min(box[2:])
        for index, line in enumerate(lines):
            if abs(line.depth(centre)) > margin:
                if direction := line.event(self.clear_of.get(index), centre):
                    self.events[direction, index] += 1
                self.clear_of[index] = centre
        for index, zone in enumerate(zones):
            depth = zone.depth(centre)
            if depth > 0 and index not in self.zones:
                self.zones.add(index)
                self.events["visit", index] += 1
            elif depth < -2 * margin:
                self.zones.discard(index)


class Census:
    """Forgets each object when its tracker does, so that a camera can run for ever."""

    def __init__(self, counting: Counting, size: tuple[int, int], names: Sequence[str]) -> None:
        self.lines = [line.in_pixels(size) for line in counting.lines]
        self.zones = [zone.in_pixels(size) for zone in counting.zones]
        self.names = names
        self._journeys: dict[Track, _Journey] = {}
        self._finished: dict[Event, Counter[str]] = {}

    def update(self, tracks: Iterable[Track]) -> Counts:
        gone, self._journeys = self._journeys, {}
        for track in tracks:
            journey = self._journeys[track] = gone.pop(track) if track in gone else _Journey()
            journey.move(track.box, self.lines, self.zones)
        self._add(gone, self._finished)
        totals = {event: names.copy() for event, names in self._finished.items()}
        self._add(self._journeys, totals)
        present = [journey.zones for track, journey in self._journeys.items() if track.number]
        return Counts(
            totals.get(SEEN, Counter()),
            [
                {way: totals.get((way, index), Counter()) for way in line.directions}
                for index, line in enumerate(self.lines)
            ],
            [totals.get(("visit", index), Counter()) for index in range(len(self.zones))],
            [sum(index in zones for zones in present) for index in range(len(self.zones))],
        )

    def _add(self, journeys: dict[Track, _Journey], totals: dict[Event, Counter[str]]) -> None:
        for track, journey in journeys.items():
            for event, times in journey.events.items() if track.number else ():
                if event not in totals:
                    totals[event] = Counter()
                totals[event][self.names[track.class_id]] += times

    def draw(self, counts: Counts, labeller: Labeller) -> None:
        """Each line and zone, with its totals."""
        pen = ImageDraw.Draw(labeller.picture)
        outlines = [*map(list, self.lines), *([*z.corners, z.corners[0]] for z in self.zones)]
        texts = [
            *(", ".join(f"{n.total()} {way}" for way, n in c.items()) for c in counts.crossings),
            *(
                f"{inside} inside, {visits.total()} in all"
                for inside, visits in zip(counts.inside, counts.visits, strict=True)
            ),
        ]
        for outline in outlines:
            pen.line(outline, COLOUR, max(1, labeller.text_size // 6))
        for outline, text in zip(outlines, texts, strict=True):
            x, y = map(round, outline[0])
            labeller.put(text, COLOUR, (x, y, x, y + 3 * labeller.text_size))
