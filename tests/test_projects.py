"""`init`, `check` and `anchors`, on each kind of data set."""

import json
import shutil

import numpy as np
import pytest
from helpers import ROOT, run_cli
from PIL import Image

import darkpy
from darkpy.formats.data import DataFile
from darkpy.layers.network import Network
from darkpy.projects.anchors import fit_anchors
from darkpy.projects.check import check
from darkpy.training.datasets import read_datasets

CFG = ROOT / "cfg/small-yolo.cfg"
NAMES = ["=no", "../$x^$ \u00e9"]
PIXELS = [[10, 20, 50, 60, 0], [100, 10, 180, 90, 1]]
BOXES = {NAMES[0]: [0.15, 0.4, 0.2, 0.4], NAMES[1]: [0.7, 0.5, 0.4, 0.8]}
LABELS = "".join(f"{i} {' '.join(map(str, box))}\n" for i, box in enumerate(BOXES.values()))


def put(path, text=None, size=(200, 100), **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if text is None:
        rng = np.random.default_rng(list(str(path).encode()))
        Image.fromarray(rng.integers(256, size=(*size[::-1], 3), dtype=np.uint8)).save(
            path, **options
        )
    else:
        path.write_text(text, "utf-8")


def xml(rows=PIXELS, size=(200, 100)):
    things = "".join(
        f"<object><name>{NAMES[n]}</name><bndbox><xmin>{a}</xmin><ymin>{b}</ymin>"
        f"<xmax>{c}</xmax><ymax>{d}</ymax></bndbox></object>"
        for a, b, c, d, n in rows
    )
    return "<annotation><size><width>{}</width><height>{}</height></size>{}</annotation>".format(
        *size, things
    )


def darknet(root, split, stems):
    for stem in stems:
        put(root / f"obj/{split}{stem}.JPG")
        put(root / f"obj/{split}{stem}.txt", LABELS)
    put(root / f"{split}.txt", "".join(f"C:\\old\\obj\\{split}{stem}.JPG\r\n" for stem in stems))
    put(root / "obj/classes.txt", "\n".join(NAMES))


def roboflow(root, split, stems):
    for stem in stems:
        put(root / f"{split}/images/{stem}.jpg")
        put(root / f"{split}/labels/{stem}.txt", LABELS)
    text = f"train: ../train/images\nval: ../val/images\ntest: ../test/images\nnames: {NAMES}"
    put(root / "data.yaml", text)


def ultralytics(root, split, stems):
    for stem in stems:
        put(root / f"images/{split}/{stem}.png")
        put(root / f"labels/{split}/{stem}.txt", LABELS)
    names = "".join(f"\n  {number}: {name}" for number, name in enumerate(NAMES))
    put(root / "d.yaml", f"path: /elsewhere\ntrain: images/train\nval: images/val\nnames:{names}")


def voc(root, split, stems):
    for stem in stems:
        put(root / f"JPEGImages/{split}{stem}.jpg")
        put(root / f"Annotations/{split}{stem}.xml", xml())
    put(root / f"ImageSets/Main/{split}.txt", "\n".join(split + stem for stem in stems))


def coco(root, split, stems):
    for stem in stems:
        put(root / f"{split}2017/{stem}.jpg")
    document = {
        "images": [{"id": stem, "file_name": f"{stem}.jpg"} for stem in stems],
        "categories": [{"id": 7 + 2 * number, "name": name} for number, name in enumerate(NAMES)],
        "annotations": [
            {"image_id": stem, "category_id": 7 + 2 * n, "bbox": [a, b, c - a, d - b]}
            for stem in stems
            for a, b, c, d, n in PIXELS
        ],
    }
    put(root / f"annotations/instances_{split}2017.json", json.dumps(document))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def read_project(folder):
    network, data = Network.read(next(folder.glob("*.cfg"))), DataFile(next(folder.glob("*.data")))
    return network, data.names()[1], read_datasets(data, network, ["train", "valid"])


@pytest.mark.parametrize("write", [darknet, roboflow, ultralytics, voc, coco])
def test_each_kind_gives_the_same_project_which_can_be_moved(tmp_path, write):
    write(tmp_path / "set", "train", "abc")
    write(tmp_path / "set", "val", "ab")
    before = contents(tmp_path / "set")
    project = darkpy.init(tmp_path / "set", tmp_path / "p", CFG)
    assert contents(tmp_path / "set") == before and project.counts == {"train": 3, "valid": 2}
    shutil.rmtree(tmp_path / "set")
    network, names, sets = read_project((tmp_path / "p").rename(tmp_path / "moved"))
    assert sorted(names) == sorted(NAMES) and network.classes == 2 and network.size == (224, 128)
    for truth in sets[0].truths + sets[1].truths:
        np.testing.assert_allclose(truth[:, :4], [BOXES[names[int(n)]] for n in truth[:, 4]], 1e-5)
    assert len({image.read_bytes() for dataset in sets for image in dataset.images}) == 5


@pytest.mark.parametrize(
    ("size", "box"), [((200, 100), [0.6, 0.15, 0.4, 0.2]), ((100, 200), [0.3, 0.2, 0.4, 0.2])]
)
def test_boxes_follow_a_photo_that_is_stored_on_its_side(tmp_path, size, box):
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    for stem in "ab":
        put(tmp_path / f"set/{stem}.jpg", exif=exif)
        put(tmp_path / f"set/{stem}.xml", xml(PIXELS[:1], size))
    darkpy.init(tmp_path / "set", tmp_path / "p", CFG)
    np.testing.assert_allclose(read_project(tmp_path / "p")[2][0].truths[0][0, :4], box, 1e-5)


def test_class_folders_make_a_classifier_with_a_seeded_split(tmp_path):
    for name, number in np.ndindex(2, 20):
        put(tmp_path / f"set/{('cat', 'cat 2')[name]}/{number}.png", size=(9, 9))
    lists = []
    for out, seed in ("a", 0), ("b", 0), ("c", 1):
        darkpy.init(tmp_path / "set", tmp_path / out, seed=seed)
        network, names, (_, valid) = read_project(tmp_path / out)
        assert names == ["cat", "cat 2"] and not network.heads and valid.truths == [0] * 3 + [1] * 3
        lists.append([image.name for image in valid.images])
    assert lists[0] == lists[1] != lists[2]


BOMB = '<!DOCTYPE a [<!ENTITY e "x">]><annotation>&e;</annotation>'


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("Annotations/traina.xml", BOMB, "not readable as XML"),
        ("Annotations/traina.xml", xml().replace(">10<", ">nan<"), "must be a number"),
        ("Annotations/traina.xml", xml(size=(20, 10)), "far outside"),
        ("JPEGImages/traina.jpg", "text", "not an image"),
        ("data.yaml", "names: !!python/object/apply:os.getcwd []", "plain YAML"),
        ("a.json", '{"images": [{}], "annotations": [], "categories": []}', "COCO's form"),
    ],
)
def test_faults_are_named_and_nothing_is_written(tmp_path, name, text, message):
    voc(tmp_path / "set", "train", "abc")
    put(tmp_path / "set" / name, text)
    with pytest.raises(darkpy.DarkpyError, match=message):
        darkpy.init(tmp_path / "set", tmp_path / "p", CFG)
    assert not (tmp_path / "p").exists()
    if "traina" in name:
        project = darkpy.init(tmp_path / "set", tmp_path / "p", CFG, skip_faulty=True)
        assert sum(project.counts.values()) == 2


@pytest.mark.parametrize("out", ["set/p", "."])
def test_init_writes_neither_into_the_source_nor_over_files(tmp_path, out):
    voc(tmp_path / "set", "train", "ab")
    with pytest.raises(darkpy.DarkpyError, match="choose another --out"):
        darkpy.init(tmp_path / "set", tmp_path / out, CFG)


def test_check_lists_every_fault_at_once(tmp_path):
    for stem in "abcdef":
        put(tmp_path / f"{stem}.png")
        put(tmp_path / f"{stem}.txt", "0 .5 .5 .2 .2")
    shutil.copy(tmp_path / "a.png", tmp_path / "e.png")
    shutil.copy(tmp_path / "a.png", tmp_path / "f.png")
    (tmp_path / "b.png").write_bytes((tmp_path / "b.png").read_bytes()[:999])
    (tmp_path / "c.txt").unlink()
    put(tmp_path / "d.txt", "0 .5 .5 .005 .2\n9 .5 .5 .1 .1")
    put(tmp_path / "t.list", "\n".join(f"{stem}.png" for stem in "abcdez"))
    put(tmp_path / "v.list", "f.png")
    put(tmp_path / "x.names", "\n".join(NAMES))
    put(tmp_path / "x.data", "train=t.list\nvalid=v.list")
    report = check(tmp_path / "x.data", out=tmp_path / "out")
    errors = "z.png", "no c.txt", "d.txt:2: class 9", "b.png: cannot be read", "f.png: in the valid"
    warnings = "e.png: a duplicate", "train list has no examples", "valid list has no", "too small"
    for parts, lines in (errors, report.errors), (warnings, report.warnings):
        assert all(part in line for part, line in zip(parts, lines, strict=True))
    assert [path.name for path in report.pictures] == ["classes.png", "boxes.png", "samples.jpg"]


def test_anchors_find_clusters_and_survive_identical_boxes(shapes):
    centres = np.array([[10, 20], [60, 30], [100, 200]])
    sizes = np.repeat(centres, 200, 0) * np.random.default_rng(0).uniform(0.9, 1.1, (600, 2))
    np.testing.assert_allclose(fit_anchors(sizes, 3).sizes, centres, rtol=0.02)
    same = fit_anchors(np.full((5, 2), 40.0), 3)
    assert (same.text(), same.overlap) == ("32,32, 40,40, 50,50", 1)
    first, second = (run_cli("anchors", shapes, CFG, check=True).stdout for _ in range(2))
    assert first == second and first.count(",") == 5
