"""Train the bundled detector. Needs the `recipe` extra.

VOC is the VOC2007 folder, with trainval and test unpacked into it. WORK receives the labels, the
backbone and the checkpoints. Run the same command again to resume.
"""

import subprocess
import sys
from pathlib import Path

import click
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import darkpy
from darkpy.backends.cpu.inference import Inference
from darkpy.formats.weights import read_header, write_weights
from darkpy.graph import ops
from darkpy.layers.network import Network
from darkpy.layers.storage import load_arrays, save_arrays
from darkpy.projects import sources
from darkpy.projects.create import write_split
from darkpy.projects.readers.base import Choices
from darkpy.vision import resize
from darkpy.vision.images import read_image

BUNDLED = Path(darkpy.__file__).parent / "bundled"
BACKBONE = "timm/efficientnet_b0.ra_in1k"
BLOCKS = 1, 2, 2, 3, 3, 4, 1  # in each stage
LOWEST_SWISH_INPUT = -65  # over 500 photos
IMAGENET_MEAN, IMAGENET_DEVIATION = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])


def write_backbone(path):
    tensors = load_file(hf_hub_download(BACKBONE, "model.safetensors"))
    # Darknet feeds pixels from 0 to 1, so the first layer takes over ImageNet's normalisation.
    stem = tensors["conv_stem.weight"] = (
        tensors["conv_stem.weight"] / IMAGENET_DEVIATION[:, None, None]
    )
    tensors["bn1.running_mean"] = tensors["bn1.running_mean"] + stem.sum((2, 3)) @ IMAGENET_MEAN

    def normalised(convolution, norm):
        statistics = "bias", "weight", "running_mean", "running_var"
        return [*(f"{norm}.{name}" for name in statistics), f"{convolution}.weight"]

    gate = [
        f"se.conv_{step}.{name}" for step in ("reduce", "expand") for name in ("bias", "weight")
    ]
    first = [*normalised("conv_dw", "bn1"), *gate, *normalised("conv_pw", "bn2")]
    expanding = [*normalised("conv_pw", "bn1"), *normalised("conv_dw", "bn2"), *gate]
    expanding += normalised("conv_pwl", "bn3")
    names = normalised("conv_stem", "bn1")
    for stage, count in enumerate(BLOCKS):
        for block in range(count):
            names += [f"blocks.{stage}.{block}.{name}" for name in (expanding if stage else first)]
    write_weights(path, (tensors[name] for name in names), 0)


def narrow_swish_inputs(cfg, weights, photos, out):
    """Darknet built with -Ofast turns swish(x) into NaN below -88, and a few channels reach -250.

    At that size swish is nearly relu, so such a channel can be scaled down and its readers up.
    """
    network = Network.read(cfg)
    arrays, graph = load_arrays(network, weights), network.graph
    swishes = [node for node in graph.nodes if node.op == ops.Activation("swish")]
    inputs = graph._replace(outputs=[node.inputs[0] for node in swishes])
    engine, x = (
        Inference(inputs, load_arrays(network, weights), 1),
        np.empty(graph.input.shape, "f"),
    )
    lows = [0] * len(swishes)
    for photo in photos:
        resize.stretch(x, read_image(photo))
        maps = engine.forward(x[None])
        lows = [np.minimum(low, y.min((0, 2, 3))) for low, y in zip(lows, maps, strict=True)]

    def scale_readers(value, factors):
        for node in (node for node in graph.nodes if value in node.inputs):
            if not isinstance(node.op, ops.Convolution):  # the gate's pool, or its product
                scale_readers(node.output, factors)
            else:
                arrays[node.op.weights] *= factors.reshape(
                    (-1, 1, 1, 1) if node.op.depthwise else (-1, 1, 1)
                )

    for node, low in zip(swishes, lows, strict=True):
        factors = np.maximum(low / LOWEST_SWISH_INPUT, 1)
        for parameter in network.parameters:
            if parameter.layer == node.layer and parameter.role in ("scales", "biases"):
                arrays[parameter] /= factors
        scale_readers(node.output, factors)
    save_arrays(network, out, arrays, read_header(weights).seen)


def write_lists(voc, work):
    with sources.opened([voc], Choices(format="voc"), link=True) as source:
        # Difficult objects are learned from, and ignored in the test.
        trainval = [
            sample._replace(boxes=np.concatenate([sample.boxes, sample.ignored]))
            for sample in source.samples
            if sample.split != "test"
        ]
        test = [sample for sample in source.samples if sample.split == "test"]
        # Training never sees the test split, and the final weights are kept, not the best.
        for split, samples in ("train", trainval), ("test", test):
            keys = write_split(work, "voc", split, samples, [], link=True)
            keys["names"] = BUNDLED / "voc.names"
            (work / f"{split}.data").write_text("".join(f"{k} = {v}\n" for k, v in keys.items()))


@click.command(help=__doc__)
@click.argument("voc", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.argument("work", type=click.Path(resolve_path=True, path_type=Path))
def main(voc, work):
    if not (work / "test.data").exists():
        write_lists(voc, work)

    def run(*arguments):
        subprocess.run([sys.executable, "-m", "darkpy", *map(str, arguments)], cwd=work, check=True)

    cfg, final = BUNDLED / "voc.cfg", work / "voc_final.weights"
    if not final.exists():
        write_backbone(work / "backbone.weights")
        start = "--resume" if (work / "voc_last.state").exists() else "backbone.weights"
        run("train", cfg, "train.data", start, "--out", work)
    narrow_swish_inputs(
        cfg, final, sorted(work.glob("voc_train/*.jpg"))[:500], work / "voc.weights"
    )
    run("test", cfg, "test.data", "voc.weights", "--split", "test", "--metric", "voc07")


if __name__ == "__main__":
    main()
