"""Train the bundled detector. Needs the `recipe` extra.

VOC is the VOC2007 folder, with trainval and test unpacked into it. WORK receives the labels, the
backbone and the checkpoints. Run the same command again to resume.
"""

import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import click
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import darkpy
from darkpy.formats.weights import write_weights

BUNDLED = Path(darkpy.__file__).parent / "bundled"
BACKBONE = "timm/efficientnet_b0.ra_in1k"
BLOCKS = 1, 2, 2, 3, 3, 4, 1  # in each stage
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


def write_split(voc, split, folder, kinds):
    """Link the split's images, and label the objects whose `difficult` flag is among `kinds`."""
    names = (BUNDLED / "voc.names").read_text().split()
    folder.mkdir(parents=True, exist_ok=True)
    images = []
    for key in (voc / "ImageSets/Main" / f"{split}.txt").read_text().split():
        root = ElementTree.parse(voc / "Annotations" / f"{key}.xml")
        size = np.array([float(root.findtext(f"size/{side}")) for side in ("width", "height")])
        rows = []
        for thing in root.findall("object"):
            if thing.findtext("difficult") in kinds:
                low, high = (
                    np.array([float(thing.findtext(f"bndbox/{axis}{end}")) for axis in "xy"]) - 1
                    for end in ("min", "max")
                )
                rows.append(
                    [
                        names.index(thing.findtext("name")),
                        *(low + high) / 2 / size,
                        *(high - low) / size,
                    ]
                )
        images.append(folder / f"{key}.jpg")
        np.savetxt(folder / f"{key}.txt", rows, "%.7g")
        if not images[-1].exists():
            images[-1].symlink_to(voc / "JPEGImages" / f"{key}.jpg")
    return [str(image) for image in images]


@click.command(help=__doc__)
@click.argument("voc", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.argument("work", type=click.Path(resolve_path=True, path_type=Path))
def main(voc, work):
    lists = {
        "train": write_split(voc, "trainval", work / "train", ("0", "1")),
        "valid": write_split(voc, "test", work / "valid", ("0",)),
        "difficult": write_split(voc, "test", work / "difficult", ("1",)),
    }
    for key, images in lists.items():
        (work / f"{key}.txt").write_text("\n".join(images))
    # Training never sees the test split, and the final weights are kept, not the best.
    names = f"names = {BUNDLED / 'voc.names'}\n"
    (work / "train.data").write_text(names + "train = train.txt\n")
    (work / "test.data").write_text(names + "valid = valid.txt\ndifficult = difficult.txt\n")

    def run(*arguments):
        subprocess.run([sys.executable, "-m", "darkpy", *map(str, arguments)], cwd=work, check=True)

    cfg, final = BUNDLED / "voc.cfg", work / "voc_final.weights"
    if not final.exists():
        write_backbone(work / "backbone.weights")
        start = "--resume" if (work / "voc_last.state").exists() else "backbone.weights"
        run("train", cfg, "train.data", start, "--out", work)
    run("test", cfg, "test.data", final, "--metric", "voc07")


if __name__ == "__main__":
    main()
