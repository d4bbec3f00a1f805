"""Run a network and decode its heads. `Model` and the stand-ins for other libraries share this."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from darkpy.backends import Inference, Sieve
from darkpy.graph.ops import Array
from darkpy.layers.heads.anchored import AnchoredHead
from darkpy.layers.heads.base import Candidates, DetectionHead, Slots
from darkpy.layers.network import Network


class ScoredSlots(NamedTuple):
    """One row for each box that may score above a threshold, with a score for every class."""

    boxes: Array  # centre and size, in fractions of the network's input
    objectness: Array
    scores: Array  # [rows, classes]; zero where it is not above the threshold
    places: NDArray[np.int64]  # among all the slots of the head


class HeadMap(NamedTuple):
    """What one head is given for one image, as [height, width, channels]."""

    network: Network
    head: DetectionHead
    raw: Array

    def candidates(self, threshold: float, hier: float | None) -> Candidates:
        found = self.head.decode(self.raw, threshold, hier)
        return found._replace(boxes=self._uncropped(found.boxes))

    def scored(self, threshold: float, hier: float | None) -> ScoredSlots:
        slots = self.head.likely(self.raw, threshold)
        scores = self.head.scores(slots.values, hier)
        return ScoredSlots(
            boxes=self._uncropped(self.head.boxes(slots)),
            objectness=self.head.objectness(slots.values)[:, 0],
            scores=np.where(scores > threshold, scores, 0),
            places=slots.places,
        )

    def every_box(self) -> tuple[Array, Array]:
        """The box [slots, 4] and the objectness [slots] of every slot, however unlikely."""
        values, places = self.head.every(self.raw[None])
        # Columns of a table this wide are slow to work on in place.
        leading = np.ascontiguousarray(values[0, :, : self.head.box_values + 1].T).T
        boxes = self.head.boxes(Slots(leading, places))
        return self._uncropped(boxes), self.head.objectness(leading)[:, 0]

    def _uncropped(self, boxes: Array) -> Array:
        return self.network.window.outward(boxes) if self.network.crop else boxes


class Maps(NamedTuple):
    """One image's outputs, each as [height, width, channels]."""

    network: Network
    outputs: list[Array]  # one for each head, or else the last layer's
    extras: list[Array]  # in the order of `network.extras`

    @property
    def heads(self) -> list[HeadMap]:
        pairs = zip(self.network.heads, self.outputs, strict=False)  # a classifier has no heads
        return [HeadMap(self.network, head, raw) for head, raw in pairs]

    def copy(self) -> Maps:
        """One that outlasts `run`'s block. It has no extras."""
        return Maps(self.network, [output.copy() for output in self.outputs], [])

    def embeddings(self, found: list[Candidates]) -> Array | None:
        """Each candidate's share of its head's `embedding_layer`, if every head has one."""
        features = extras_of_kind(self.network, "embeddings", self.extras).values()
        if len(features) != len(found):
            return None
        rows = [
            feature.reshape(raw.size // head.slot_size, -1)[part.slots]
            for (_, head, raw), feature, part in zip(self.heads, features, found, strict=True)
        ]
        return np.concatenate(rows) if len({row.shape[1] for row in rows}) == 1 else None


@contextlib.contextmanager
def run(
    network: Network, engine: Inference, images: Array, threads: int, threshold: float | None
) -> Iterator[list[Maps]]:
    """Lends each image's maps until the block ends.

    Given a `threshold`, the heads' maps may be decoded only at that threshold or a higher one.
    """
    sieves = [] if threshold is None else [_sieve(head, threshold) for head in network.heads]
    count = len(network.graph.outputs)
    with engine.run(images, threads, sieves) as outputs:
        by_image = ([output[index] for output in outputs] for index in range(len(images)))
        yield [Maps(network, maps[:count], maps[count:]) for maps in by_image]


def extras_of_kind(network: Network, kind: str, extras: list[Array]) -> dict[int, Array]:
    """By layer. See `Network.extras`."""
    pairs = zip(network.extras, extras, strict=True)
    return {layer: extra for (name, layer), extra in pairs if name == kind}


def _sieve(head: DetectionHead, threshold: float) -> Sieve | None:
    if not isinstance(head, AnchoredHead):
        return None
    return Sieve(head.slot_size, column=head.box_values, floor=head.objectness_floor(threshold))
