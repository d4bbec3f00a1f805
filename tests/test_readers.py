"""The variety within each format of labels, and what could be read in two ways."""

import base64
import json
import shutil

import exports
import numpy as np
import pytest
from exports import LABELS, NAMES, put, xml

import darkpy
from darkpy.projects import folder, sources
from darkpy.projects.readers.base import Choices
from darkpy.projects.splits import named_splits


def read(path, **choices):
    with sources.opened([path], Choices(**choices), link=False) as source:
        return source


def objects(source, kind="boxes"):
    """As [name, left, top, right, bottom] in pixels."""
    found = []
    for sample in source.samples:
        for x, y, width, height, number in getattr(sample, kind).tolist():
            corners = np.array([x - width / 2, y - height / 2, x + width / 2, y + height / 2])
            pixels = (corners * [*sample.size, *sample.size]).round().astype(int)
            found.append([source.names[int(number)], *pixels.tolist()])
    return found


def one_image(tmp_path, name, content, **choices):
    """With the labels of a.jpg, which is 200x100."""
    put(tmp_path / "a.jpg")
    put(tmp_path / name, content if isinstance(content, str) else json.dumps(content))
    return read(tmp_path, **choices)


@pytest.mark.parametrize(
    ("shape", "box"),
    [
        ('box xtl="80" ytl="40" xbr="120" ybr="60" rotation="90"', [90, 30, 110, 70]),
        ('box xtl="90" ytl="40" xbr="110" ybr="60" rotation="45"', [86, 36, 114, 64]),
        ('polygon points="10,50;30,20;60,70"', [10, 20, 60, 70]),
        ('ellipse cx="100" cy="50" rx="30" ry="10" rotation="90"', [90, 20, 110, 80]),
        ('mask rle="1, 2" left="5" top="6" width="20" height="30"', [5, 6, 25, 36]),
    ],
)
def test_cvats_shapes(tmp_path, shape, box):
    others = '<polyline label="lane" points="1,1;9,9"/><tag label="sunny"/>'
    text = f'<annotations><image name="a.jpg"><{shape} label="x"/>{others}</image></annotations>'
    source = one_image(tmp_path, "annotations.xml", text)
    assert objects(source) == [["x", *box]] and source.names == ["x"]
    assert +source.account.boxes == {"they are points or lines": 1}


def test_cvats_tracks_and_skeletons(tmp_path):
    for frame in range(3):
        put(tmp_path / f"images/frame_{frame:06}.PNG")
    box = '<box frame="{}" outside="{}" xtl="1" ytl="2" xbr="30" ybr="40"/>'
    joints = "".join(
        f'<points points="{point}" outside="{outside}"/>'
        for point, outside in (("50,10", 0), ("70,60", 0), ("0,0", 1))
    )
    tracks = f'<track label="car">{box.format(0, 0)}{box.format(1, 1)}</track>'
    tracks += f'<track label="cow"><skeleton frame="1">{joints}</skeleton></track>'
    put(tmp_path / "annotations.xml", f"<annotations>{tracks}</annotations>")
    source = read(tmp_path)
    assert objects(source) == [["car", 1, 2, 30, 40], ["cow", 50, 10, 70, 60]]
    assert [len(sample.boxes) for sample in source.samples] == [1, 1, 0]


def test_labelmes_circles_groups_and_embedded_image(tmp_path):
    put(image := tmp_path / "a.png")
    shapes = [
        {"label": "ball", "shape_type": "circle", "points": [[50, 50], [56, 58]]},
        {"label": "cat", "group_id": 0, "points": [[1, 2], [9, 2], [9, 9]]},
        {"label": "cat", "group_id": 0, "points": [[20, 20], [30, 20], [30, 40]]},
        {"label": "nose", "shape_type": "point", "points": [[5, 5]]},
    ]
    data = base64.b64encode(image.read_bytes()).decode()
    image.unlink()
    document = {"shapes": shapes, "imagePath": "a.png", "imageData": data}
    put(tmp_path / "a.json", json.dumps(document))
    assert objects(read(tmp_path)) == [["ball", 40, 40, 60, 60], ["cat", 1, 2, 30, 40]]


def test_label_studios_turns_separate_labels_and_second_opinions(tmp_path):
    place = {"x": 50, "y": 10, "width": 20, "height": 30, "rotation": 90}
    size = {"id": "r", "original_width": 200, "original_height": 100}
    chosen = [size | {"value": place}, size | {"value": place | {"labels": ["x"]}}]
    annotations = [
        {"result": [], "updated_at": "2026"},
        {"result": [*chosen, {"type": "relation"}], "updated_at": "2025", "ground_truth": True},
        {"result": [], "updated_at": "2027", "ground_truth": True, "was_cancelled": True},
    ]
    tasks = [
        {"data": {"photo": "s3://bucket/a.jpg?signature=1"}, "annotations": annotations},
        {"data": {"photo": "not yet labelled.jpg"}, "annotations": []},
    ]
    assert objects(one_image(tmp_path, "project.json", tasks)) == [["x", 70, 10, 100, 50]]


def test_cocos_outlines_crowds_and_parents(tmp_path):
    things = [
        {"bbox": [], "segmentation": [[10, 10, 30, 10, 30, 20], [50, 60, 40, 40, 45, 45]]},
        {"keypoints": [0, 0, 0, 5, 6, 2, 15, 26, 1]},
        {"bbox": [1, 2, 3, 4], "iscrowd": 1, "attributes": {"occluded": False}},
        {"bbox": ["5", "5", "50", "50"], "iscrowd": 1},
    ]
    document = {
        "images": [{"id": "7", "file_name": "C:\\sets\\A.JPG"}],
        "categories": [{"id": 0, "name": "all"}, {"id": 1, "name": "x", "supercategory": "all"}],
        "annotations": [thing | {"image_id": 7, "category_id": 1} for thing in things],
    }
    source = one_image(tmp_path, "labels.json", document)
    assert objects(source) == [["x", 10, 10, 50, 60], ["x", 5, 6, 15, 26], ["x", 1, 2, 4, 6]]
    assert objects(source, "ignored") == [["x", 5, 5, 55, 55]] and source.names == ["x"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("l.csv", "Boxes\n\nImage;Label;X Min;Y Min;X Max;Y Max\na.jpg;x;10,0;20;50;60\n;;;;;"),
        ("l.tsv", "class\tfile\tcx\tcy\twidth\theight\nx\ta\t.15\t.4\t.2\t.4"),
        ("l.csv", "image,label,x0,y0,x1,y1\na.jpg,x,10,20,50,60"),
        ("l.csv", "label,bbox_x,bbox_y,bbox_width,bbox_height,image_name\nx,10,20,40,40,a.jpg"),
        ("l.csv", "x,10,20,40,40,a.jpg,200,100"),
        ("l.csv", "a.jpg,10,20,50,60,x"),
        ("l.csv", "TRAIN,gs://bucket/a.jpg,x,.05,.2,,,.25,.6,,"),
        ("a.txt", "x 0.00 0 -0.2 10.0 20.0 50.0 60.0 1.8 0.4 1.2 1.8 1.4 8.4 0.01"),
        ("a.txt", "gsd:0.1\n10 40 30 20 50 40 30 60 x 0"),
        ("a.xml", "<annotation><object><name>x</name><polygon><pt><x>10</x><y>60</y></pt>"
                  "<pt><x>50</x><y>20</y></pt></polygon></object></annotation>"),
    ],
)  # fmt: skip
def test_the_same_box_in_other_dialects(tmp_path, name, text):
    assert objects(one_image(tmp_path, name, text)) == [["x", 10, 20, 50, 60]]


@pytest.mark.parametrize(
    ("form", "box"),
    [("xyxy", [30, 20, 40, 40]), ("xywh", [30, 20, 70, 60]), ("cxcywh", [10, 0, 50, 40])],
)
def test_four_numbers_of_unknown_meaning(tmp_path, form, box):
    with pytest.raises(darkpy.DarkpyError, match="--boxes"):
        one_image(tmp_path, "l.csv", 'image_id,class,bbox\na,x,"[30, 20, 40, 40]"')
    assert objects(read(tmp_path, boxes=form)) == [["x", *box]]


def test_a_size_that_is_not_the_images(tmp_path):
    resized = one_image(tmp_path, "a.xml", xml([[20, 40, 100, 80, 0]], (400, 200)))
    assert objects(resized) == [[NAMES[0], 10, 20, 50, 40]]
    with pytest.raises(darkpy.DarkpyError, match=r"400x400, but it is 200x100.*--trust-size"):
        one_image(tmp_path, "a.xml", xml([[20, 40, 100, 80, 0]], (400, 400)))
    assert objects(read(tmp_path, trust_size="labels")) == [[NAMES[0], 10, 10, 50, 20]]
    assert objects(read(tmp_path, trust_size="images")) == [[NAMES[0], 20, 40, 100, 80]]


def test_two_formats_must_agree(tmp_path):
    put(tmp_path / "a.txt", LABELS)
    put(tmp_path / "classes.txt", "\n".join(NAMES))
    assert one_image(tmp_path, "a.xml", xml()).kind == "VOC XML"
    put(tmp_path / "classes.txt", "\n".join(NAMES[::-1]))
    with pytest.raises(darkpy.DarkpyError, match=r"--format voc.*\n.*--format darknet"):
        read(tmp_path)
    assert objects(read(tmp_path, format="darknet"))[0] == [NAMES[1], 10, 20, 50, 60]


def test_each_folder_may_number_its_own_classes_but_none_may_have_two_lists(tmp_path):
    for day, names in ("monday", "cat\ndog"), ("tuesday", "dog\nKitten"):
        put(tmp_path / f"{day}/a.jpg")
        put(tmp_path / f"{day}/a.txt", "1 .5 .5 .1 .1")
        put(tmp_path / f"{day}/classes.txt", names)
    source = read(tmp_path, rename={"Kitten": "cat"})
    assert [row[0] for row in objects(source)] == ["dog", "cat"] and source.names == ["cat", "dog"]
    put(tmp_path / "obj.names", "cat\ndog")
    with pytest.raises(darkpy.DarkpyError, match="different classes; give the right one"):
        read(tmp_path)
    assert [row[0] for row in objects(read(tmp_path, names=tmp_path / "obj.names"))] == ["dog"] * 2


def test_two_yaml_files_are_told_apart_by_the_user(tmp_path):
    for split in "train", "val":
        exports.ultralytics(tmp_path, split, "ab")
    put(tmp_path / "old.yaml", "train: images/val\nnames: [no, 007]")
    with pytest.raises(darkpy.DarkpyError, match=r"d\.yaml and .*old\.yaml"):
        read(tmp_path)
    source = read(tmp_path / "old.yaml")
    assert source.names == ["no", "007"] and len(source.samples) == 2


@pytest.mark.parametrize(
    ("names", "splits"),
    [
        ("obj_train_data obj_Validation_data testImages", "train valid test"),
        ("cars_train cars_test", "train test"),
        ("blood_test_march april latest", ""),
    ],
)
def test_folders_that_are_splits(names, splits):
    assert list(named_splits(names.split()).values()) == splits.split()


def test_a_namesake_never_stands_in_for_a_missing_image(tmp_path):
    for split in "train", "val":
        exports.createml(tmp_path, split, "abc" if split == "train" else "a")
    (tmp_path / "train/c.jpg").rename(tmp_path / "val/c.jpg")
    with pytest.raises(darkpy.DarkpyError, match=r"no image c\.jpg in .*train"):
        read(tmp_path)


def test_images_of_one_name_cost_no_more_each_when_there_are_more(tmp_path, monkeypatch):
    put(tmp_path / "image.jpg")
    comparisons, closeness = [], folder._closeness
    monkeypatch.setattr(folder, "_closeness", lambda *a: comparisons.append(a) or closeness(*a))
    for case in range(200):
        (tmp_path / f"set/case{case}").mkdir(parents=True)
        shutil.copy(tmp_path / "image.jpg", tmp_path / f"set/case{case}")
    document = {
        "images": [{"id": case, "file_name": f"case{case}/image.jpg"} for case in range(200)],
        "categories": [{"id": 1, "name": "x"}],
        "annotations": [{"image_id": 150, "category_id": 1, "bbox": [1, 1, 9, 9]}],
    }
    put(tmp_path / "set/all.json", json.dumps(document))
    samples = read(tmp_path / "set").samples
    assert [s.image.parent.name for s in samples if len(s.boxes)] == ["case150"]
    assert len(samples) == 200 and len(comparisons) < 10 * 200


@pytest.mark.parametrize(
    "text", ["id,label\na,cat\nb,dog", "filename, cat, dog\na.jpg, 1, 0\nb.jpg, 0, 1"]
)
def test_a_table_of_classes_makes_a_classifier(tmp_path, text):
    put(tmp_path / "b.jpg")
    source = one_image(tmp_path, "labels.csv", text)
    assert source.names == ["cat", "dog"] and [s.class_id for s in source.samples] == [0, 1]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ("images/a.png masks/a.png", "mask"),
        ("train/a.png test/b.png", "labels for none"),
        ("day/a.png day/a.json night/b.png night/b.json", "a form that darkpy does not read"),
        ("day/a.png night/b.png labels.xml", "not readable as XML"),
    ],
)
def test_folders_are_not_taken_for_classes_by_default(tmp_path, files, message):
    for name in files.split():
        put(tmp_path / name, None if name.endswith(".png") else "{}")
    with pytest.raises(darkpy.DarkpyError, match=message):
        read(tmp_path)


def test_typed_names_that_differ_by_case_are_one_class_unless_they_are_letters(tmp_path):
    rows = "".join(f"a.jpg,1,1,9,9,{name}\n" for name in ("cat", "Cat ", "a", "A"))
    assert [row[0] for row in objects(one_image(tmp_path, "l.csv", rows))] == [
        "cat",
        "cat",
        "a",
        "A",
    ]


def test_label_studios_yolo_export_finds_the_images_from_before_the_upload(tmp_path):
    put(tmp_path / "export/labels/0f6142fb-my_cat_1.txt", "0 .15 .4 .2 .4")
    put(tmp_path / "export/classes.txt", "x")
    put(tmp_path / "photos/my cat (1).jpg")
    assert objects(read(tmp_path / "export", images=tmp_path / "photos")) == [["x", 10, 20, 50, 60]]


def test_a_missing_names_file_is_not_replaced_by_another(tmp_path):
    put(tmp_path / "obj.data", "names = data/mine.names")
    put(tmp_path / "coco.names", "person")
    with pytest.raises(darkpy.DarkpyError, match=r"mine\.names.*--names"):
        one_image(tmp_path, "a.txt", "0 .5 .5 .1 .1")
    put(tmp_path / "cfg/mine.names", "cat")
    assert read(tmp_path).names == ["cat"]
