"""One small data set, written as each labelling tool would write it."""

import json

import numpy as np
from PIL import Image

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


def cvat(root, split, stems):
    boxes = "".join(
        f'<box label="{NAMES[n]}" xtl="{a}" ytl="{b}" xbr="{c}" ybr="{d}"/>'
        for a, b, c, d, n in PIXELS
    )
    rows = []
    for stem in stems:
        put(root / f"images/{split.title()}/{stem}.png")
        rows.append(f'<image name="{stem}.png" subset="{split.title()}">{boxes}</image>')
    put(root / f"{split}.xml", f"<annotations>{''.join(rows)}</annotations>")


def labelme(root, split, stems):
    shapes = [
        {"label": NAMES[n], "shape_type": "rectangle", "points": [[c, d], [a, b]]}
        for a, b, c, d, n in PIXELS
    ]
    for stem in stems:
        put(root / f"{split}/{stem}.jpg")
        document = {"shapes": shapes, "imagePath": f"..\\old\\{stem}.jpg", "imageWidth": 200}
        put(root / f"{split}/{stem}.json", json.dumps(document | {"imageHeight": 100}))


def studio_regions():
    return [
        {"x": a / 2, "y": b, "width": (c - a) / 2, "height": d - b, "rectanglelabels": [NAMES[n]]}
        for a, b, c, d, n in PIXELS
    ]


def label_studio(root, split, stems):
    result = [{"original_width": 200, "original_height": 100, "value": v} for v in studio_regions()]
    tasks = []
    for stem in stems:
        put(root / f"photos/{split} ({stem}).jpg")
        data = {"image": f"/data/upload/3/0f6142fb-{split}_{stem}.jpg"}
        tasks.append({"id": stem, "data": data, "annotations": [{"result": result}]})
    put(root / f"{split}.json", json.dumps(tasks))


def label_studio_csv(root, split, stems):
    regions = json.dumps(studio_regions()).replace('"', '""')
    rows = ["annotation_id,annotator,id,image,label"]
    for stem in stems:
        put(root / f"{split}/{stem}.jpg")
        rows.append(f'1,1,{stem},/data/local-files/?d=home%2F{split}%2F{stem}.jpg,"{regions}"')
    put(root / f"{split}.csv", "\n".join(rows))


def createml(root, split, stems):
    keys = "x", "y", "width", "height"
    objects = [
        {
            "label": name,
            "coordinates": dict(zip(keys, np.multiply(box, [200, 100] * 2), strict=True)),
        }
        for name, box in BOXES.items()
    ]
    for stem in stems:
        put(root / f"{split}/{stem}.jpg")
    entries = [{"image": f"{stem}.jpg", "annotations": objects} for stem in stems]
    put(root / f"{split}/_annotations.createml.json", json.dumps(entries))


def table(root, split, stems):
    rows = ["filename,width,height,class,xmin,ymin,xmax,ymax"]
    for stem in stems:
        put(root / f"images/{split}/{stem}.jpg")
        rows += [f"{stem}.jpg,200,100,{NAMES[n]},{a},{b},{c},{d}" for a, b, c, d, n in PIXELS]
    put(root / f"{split}_labels.csv", "\n".join(rows))


def open_images(root, split, stems):
    rows = ["ImageID,Source,LabelName,Confidence,XMin,XMax,YMin,YMax", "z,xclick,/m/0,1,0,1,0,1"]
    for stem in stems:
        put(root / f"{split}/data/{stem}.jpg")
        rows += [
            f"{stem},xclick,/m/{n},1,{a / 200},{c / 200},{b / 100},{d / 100}"
            for a, b, c, d, n in PIXELS
        ]
    put(root / f"{split}/labels/detections.csv", "\n".join(rows))
    put(root / "metadata/classes.csv", "".join(f"/m/{n},{name}\n" for n, name in enumerate(NAMES)))


def open_images_toolkit(root, split, stems):
    lines = "".join(f"{NAMES[n]} {a}.0 {b}.0 {c}.0 {d}.0\n" for a, b, c, d, n in PIXELS)
    for stem in stems:
        put(root / f"{split}/Both/{stem}.jpg")
        put(root / f"{split}/Both/Label/{stem}.txt", lines)


def keras(root, split, stems):
    boxes = " ".join(",".join(map(str, row)) for row in PIXELS)
    for stem in stems:
        put(root / f"{split}/{stem} 1.jpg")
    put(root / f"{split}/_annotations.txt", "".join(f"{stem} 1.jpg {boxes}\n" for stem in stems))
    put(root / f"{split}/_classes.txt", "\n".join(NAMES))


WRITERS = [
    darknet, roboflow, ultralytics, voc, coco, cvat, labelme, label_studio, label_studio_csv,
    createml, table, open_images, open_images_toolkit, keras,
]  # fmt: skip
