"""Make mini-batches on threads, ahead of the engine."""

import functools
import math
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from darkpy.formats.labels import NO_BOX
from darkpy.graph.ops import Array
from darkpy.jit import cache
from darkpy.jit.memory import allocate
from darkpy.layers.network import Network
from darkpy.training import augment
from darkpy.training.datasets import Dataset
from darkpy.training.schedule import stream
from darkpy.training.settings import Settings
from darkpy.vision import crop
from darkpy.vision.images import Pixels, read_image


class MiniBatch:
    def __init__(self, number: int, network: Network, images: Array, mixing: bool = True) -> None:
        self.number, self.network, self.images, self.mixing = number, network, images, mixing
        self.truths: Any = [None] * len(images)
        self.crop_draws = np.zeros((len(images), crop.DRAW_SIZE), np.float32)
        self.jobs: list[Future[None]] = []


class Loader:
    """A sample depends only on the seed and its number, never on threads or timing.

    Each epoch is a new shuffle of the whole list.
    """

    def __init__(self, dataset: Dataset, settings: Settings, seed: int, threads: int) -> None:
        self.dataset, self.settings, self.seed, self.threads = dataset, settings, seed, threads
        self._pool = ThreadPoolExecutor(threads, "darkpy-loader")
        self._ahead: MiniBatch | None = None
        self._memory = [np.empty(0, np.float32)] * 2  # for the mini-batch being made, and in use
        self._order = functools.lru_cache(4)(
            lambda epoch: stream(seed, "order", epoch).permutation(len(dataset.images))
        )
        cache.load([augment.RECOLOUR, augment.WARP])

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def get(
        self,
        number: int,
        network: Network,
        then: tuple[int, Network, bool] | None = None,
        mixing: bool = True,
    ) -> MiniBatch:
        """Valid until the next call. `then` says what that call will ask for.

        Without `mixing`, each sample shows one image, whatever the cfg's mosaic or mixup.
        """
        batch = self._ahead
        if batch is not None:
            for job in batch.jobs:
                job.result()
        wanted = number, network.size, mixing
        if batch is None or (batch.number, batch.network.size, batch.mixing) != wanted:
            self._ahead = self._start(number, network, mixing)
            return self.get(number, network, then, mixing)
        self._ahead = self._start(*then) if then else None
        return batch

    def _start(self, number: int, network: Network, mixing: bool) -> MiniBatch:
        shape = self.settings.mini_batch, *network.graph.input.shape
        self._memory.reverse()
        if len(self._memory[0]) < math.prod(shape):
            self._memory[0] = allocate(math.prod(shape))
        images = self._memory[0][: math.prod(shape)].reshape(shape)
        batch = MiniBatch(number, network, images, mixing)
        # Small images cost mostly Python's time, which a second thread would only contend for.
        parts = min(shape[0], self.threads if math.prod(shape[1:]) > 20_000 else 1)
        batch.jobs = [
            self._pool.submit(self._fill, batch, range(i, shape[0], parts)) for i in range(parts)
        ]
        return batch

    def _fill(self, batch: MiniBatch, slots: range) -> None:
        for slot in slots:
            self._make_sample(batch, slot)

    def _make_sample(self, batch: MiniBatch, slot: int) -> None:
        network, options, out = batch.network, self.settings.augmentation, batch.images[slot]
        count, sequences = len(self.dataset.images), len(batch.images)
        sequences //= network.time_steps if options.frame_skip else 1
        step, sequence = divmod(slot, sequences)  # a sequence's frames share every random draw
        number = batch.number * sequences + sequence
        rng = stream(self.seed, "sample", number)
        frames = step * int(rng.integers(options.frame_skip) + 1) if options.frame_skip else 0
        first = int(self._order(number // count)[number % count])
        turn = [first]

        def source() -> tuple[Pixels, Any]:  # the image whose turn it is, then random ones
            index = ((turn.pop() if turn else int(rng.integers(count))) + frames) % count
            return self._read(index, len(out)), self.dataset.truths[index]

        if network.crop:
            batch.crop_draws[slot] = network.crop.draw(rng)
        mix = ""
        if options.mixes and batch.mixing and rng.random() < 0.5:
            mix = options.mixes[rng.integers(len(options.mixes))]
        canvases = [out]
        if mix in ("mixup", "cutmix"):
            canvases.append(allocate(out.size).reshape(out.shape))
        if network.heads:
            sample = functools.partial(augment.detector_sample, network=network)
        else:
            sample = functools.partial(augment.classifier_sample, classes=network.classes)
        truths = [
            sample(c, source, options=options, mosaic=mix == "mosaic", rng=rng) for c in canvases
        ]
        share = augment.blend(out, canvases[1], mix, rng) if canvases[1:] else 0
        if not network.heads:
            augment.degrade(out, None, options, rng)
            shares = truths[0] * (1 - share) + truths[-1] * share
            batch.truths[slot] = augment.class_targets(
                shares, network.tree, options.label_smoothing
            )
            return
        boxes = np.concatenate(truths)
        boxes = boxes[(boxes[:, 2:4] > boxes[:, :2]).all(1)]  # turning would give these an area
        augment.degrade(out, boxes, options, rng)
        if network.crop:
            boxes[:, :4] = network.crop.move(boxes[:, :4], batch.crop_draws[slot])
        seen = network.crop.window if network.crop else out.shape[1:]
        batch.truths[slot] = augment.final_boxes(boxes, seen, network.heads[-1].most_boxes, rng)
        if (own := self.dataset.truths[(first + frames) % count])[:, 0].max(initial=0) >= NO_BOX:
            batch.truths[slot] = own

    def _read(self, index: int, channels: int) -> Pixels:
        path = self.dataset.images[index]
        return self.dataset.read(path) if self.dataset.read else read_image(path, channels)
