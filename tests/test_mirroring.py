"""Whether images are mirrored in training is decided from the data, not from the classes' names."""

import numpy as np
import pytest
from helpers import write_cfg
from PIL import Image, ImageDraw, ImageFont, ImageOps

import darkpy
from darkpy.formats.data import DataFile
from darkpy.layers.network import Network
from darkpy.training import mirroring
from darkpy.training.datasets import Dataset, read_datasets
from darkpy.vision.images import read_image

FONT = ImageFont.load_default(40)
CLASSIFIER = """[net] batch=16 width=32 height=32 channels=3 max_crop=32 adam=1 learning_rate=.01
    policy=sgdr max_batches=200 {} [conv] filters=16 size=5 stride=2 batch_normalize=1
    activation=leaky [conv] filters=16 size=5 stride=2 batch_normalize=1 activation=leaky
    [conv] filters=2 activation=linear [avg] [softmax]"""


def scene(rng, letter, side=64, turn=10):
    """A letter on blotches, and its box. A leading minus mirrors the letter."""
    mask = Image.new("L", (60, 60))
    ImageDraw.Draw(mask).text((30, 30), letter[-1], 255, FONT, "mm", stroke_width=1)
    mask = mask.rotate(rng.uniform(-turn, turn))
    mask = mask.crop(mask.getbbox())
    mask = ImageOps.mirror(mask) if letter[0] == "-" else mask
    picture = Image.fromarray(rng.integers(0, 170, (6, 6, 3), np.uint8)).resize((side, side))
    corner = rng.integers(2, side - np.array(mask.size) - 1)
    picture.paste(tuple(rng.integers(170, 256, 3).tolist()), tuple(corner.tolist()), mask)
    return np.asarray(picture), np.array([*(corner + np.divide(mask.size, 2)), *mask.size]) / side


def decision(letters, boxes, count=60, copies=1, **options):
    rng, pictures, truths = np.random.default_rng(0), [], []
    for index in range(count):
        label = index % len(letters)
        pixels, box = scene(rng, letters[label], **options)
        pictures += [pixels] * copies
        truths += [np.float32([[*box, label]]) if boxes else label] * copies
    dataset = Dataset(list(range(len(truths))), truths)
    return mirroring.decide(dataset, "uvwxyz", pictures.__getitem__)


@pytest.mark.parametrize("boxes", [True, False])
def test_classes_that_mirror_each_other_are_found_among_others(boxes):
    assert decision(["O", "b", "A", "d"], boxes, count=120) == (
        False,
        "a mirrored 'v' looks like 'x'",
    )
    assert not decision(["F", "-F"], boxes, count=300, turn=180).flip


@pytest.mark.parametrize("boxes", [True, False])
def test_symmetric_classes_are_mirrored_even_among_near_copies(boxes):
    assert decision("OAX", boxes, count=150).flip
    assert decision("OAX", boxes, count=30, copies=8).flip


def test_a_class_that_always_faces_one_way_is_not_mirrored():
    assert decision("b", boxes=True) == (False, "'u' always faces the same way")


def test_boxes_that_are_all_a_pixel_off_do_not_stop_mirroring():
    scenes = [scene(np.random.default_rng(seed), "O") for seed in range(60)]
    truths = [np.float32([[x + 1 / 64, y, w, h, 0]]) for _, (x, y, w, h) in scenes]
    assert mirroring.decide(Dataset(list(range(60)), truths), "u", lambda i: scenes[i][0]).flip


def test_like_objects_that_are_named_for_their_side():
    rng = np.random.default_rng(0)
    truths = [
        np.float32([[x - 0.1, 0.5, 0.1, 0.1, 0], [x + 0.1, 0.5, 0.1, 0.1, 1]])
        for x in rng.uniform(0.2, 0.8, 20)
    ]
    blank = np.zeros((32, 32, 1), np.uint8)
    assert not mirroring.decide(Dataset(list(range(20)), truths), "uv", lambda _: blank).flip


def test_names_may_hint_where_there_are_too_few_examples():
    dataset, blank = Dataset([0, 1], [0, 1]), np.zeros((8, 8, 3), np.uint8)
    assert mirroring.decide(dataset, ["cleft", "bright"], lambda _: blank).flip
    assert not mirroring.decide(dataset, ["Turn_Left", "turn_right"], lambda _: blank).flip


def test_blood_cells_are_mirrored(shared, tmp_path):
    cfg = "[net] width=32 height=32 channels=3 [conv] filters=8 [yolo] classes=3"
    network = Network.read(write_cfg(tmp_path / "a.cfg", cfg))
    (dataset,) = read_datasets(DataFile(shared / "data/bccd/bccd.data"), network, ["train"])
    assert mirroring.decide(dataset, "xyz", read_image).flip


@pytest.fixture
def letters(tmp_path):
    rng = np.random.default_rng(0)
    for split, count in ("train", 160), ("valid", 60):
        paths = [tmp_path / "uv"[index % 2] / f"{split}{index}.png" for index in range(count)]
        for index, path in enumerate(paths):
            path.parent.mkdir(exist_ok=True)
            Image.fromarray(scene(rng, ["F", "-F"][index % 2], 48)[0]).save(path)
        (tmp_path / f"{split}.txt").write_text("\n".join(map(str, paths)))
    (tmp_path / "a.names").write_text("u\nv\n")
    (tmp_path / "a.data").write_text("train=train.txt\nvalid=valid.txt\nlabels=a.names\n")
    return tmp_path / "a.data"


def test_a_default_run_tells_left_from_right_and_a_cfgs_flip_is_obeyed(letters, tmp_path, caplog):
    cfg = write_cfg(tmp_path / "a.cfg", CLASSIFIER.format(""))
    assert darkpy.train(cfg, letters, out=tmp_path).best_score >= 0.97
    assert "Not mirroring images (flip=0), because a mirrored 'u' looks like 'v'" in caplog.text
    caplog.clear()
    write_cfg(cfg, CLASSIFIER.format("flip=1"))
    assert darkpy.train(cfg, letters, out=tmp_path).best_score < 0.8
    assert "irroring" not in caplog.text.replace(str(tmp_path), "")


def test_the_decision_is_kept_across_a_resume(letters, tmp_path, caplog):
    cfg = write_cfg(tmp_path / "a.cfg", CLASSIFIER.format(""))
    darkpy.train(cfg, letters, out=tmp_path, max_batches=2)
    listed = (tmp_path / "train.txt").read_text().splitlines()
    (tmp_path / "train.txt").write_text("\n".join(listed[:2]))  # too few to decide from
    darkpy.train(cfg, letters, out=tmp_path, max_batches=4, resume=True)
    assert "Not mirroring images (flip=0), as was decided when this run began" in caplog.text
