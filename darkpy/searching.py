"""Find the objects in one picture: fit it to the network, decode, join tiles and suppress."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from darkpy import decoding
from darkpy.backends import Inference
from darkpy.layers.network import Network
from darkpy.vision import boxes, resize, tiles
from darkpy.vision.detections import Detections
from darkpy.vision.images import Pixels


class Search(NamedTuple):
    """The arguments of `Model.detect`, as `Model.search` has checked them."""

    thresh: float
    nms: float
    letterbox: bool
    hier: float | None  # see `DetectionHead.scores`
    classes: list[int] | None
    tile: int | None
    nms_exponent: float
    across_classes: bool = False  # a box also suppresses those of other classes
    one_name_each: bool = False  # see `Detections.one_name_each`

    def unchosen(self) -> Search:
        """Finds everything that `choose` would choose from."""
        return self._replace(classes=None, one_name_each=False)

    def choose(self, found: Detections) -> Detections:
        if self.one_name_each:
            found = found.one_name_each()
        return found if self.classes is None else found[np.isin(found.class_id, self.classes)]


class Detector(NamedTuple):
    network: Network
    engine: Inference
    names: Sequence[str]

    def detect(self, pixels: Pixels, search: Search, threads: int, best_first: bool) -> Detections:
        """Without `best_first`, in the order of the heads' slots."""
        parts = [self._candidates(pixels, search, threads)]
        if search.tile:
            width, height = self.network.size
            for tile, frame in tiles.cut(pixels, search.tile, width / height):
                part = self._candidates(tile, search, threads)
                part = part[tiles.whole(part.relative, frame)]
                part.relative = frame.outward(part.relative)
                parts.append(part)
        found = Detections.joined(parts)
        rivals = np.zeros_like(found.class_id) if search.across_classes else found.class_id
        kept = boxes.suppress(
            found.relative, found.confidence, rivals, search.nms, search.nms_exponent
        )
        return search.choose(found[kept if best_first else np.sort(kept)])

    def _candidates(self, pixels: Pixels, search: Search, threads: int) -> Detections:
        """Before suppression, in the order of the heads' slots."""
        network = self.network
        x = np.empty((1, *network.graph.input.shape), np.float32)
        frame = (resize.letterbox if search.letterbox else resize.stretch)(x[0], pixels)
        with decoding.run(network, self.engine, x, threads, search.thresh) as (maps,):
            parts = [head.candidates(search.thresh, search.hier) for head in maps.heads]
            embeddings = maps.embeddings(parts)
        relative, scores, classes, _ = map(np.concatenate, zip(*parts, strict=True))
        if search.letterbox:
            relative = frame.inverse().outward(relative)
        size = pixels.shape[1], pixels.shape[0]
        return Detections(relative, scores, classes, size, self.names, embeddings)
