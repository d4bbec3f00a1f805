"""The usual OpenCV 4 script: CFG WEIGHTS IMAGE draws a picture; CFG WEIGHTS FOLDER prints JSON."""

import json
import os
import re
import sys

import cv2

cfg, weights, source = sys.argv[1:4]
cv2.setNumThreads(int(sys.argv[4]))
with open(cfg) as file:
    text = file.read()
size = tuple(int(re.search(rf"(?m)^{key}\s*=\s*(\d+)", text)[1]) for key in ("width", "height"))
model = cv2.dnn_DetectionModel(cv2.dnn.readNetFromDarknet(cfg, weights))
model.setInputParams(scale=1 / 255, size=size, swapRB=True)

if os.path.isdir(source):
    frames = []
    for name in sorted(name for name in os.listdir(source) if name.endswith(".jpg")):
        rows = zip(*model.detect(cv2.imread(os.path.join(source, name)), 0.25, 0.45), strict=True)
        frames.append([name, [[int(c), float(score), box.tolist()] for c, score, box in rows]])
    print(json.dumps(frames))
else:
    image = cv2.imread(source)
    for class_id, score, box in zip(*model.detect(image, 0.25, 0.45), strict=True):
        print(class_id, score, box)
        cv2.rectangle(image, box, (0, 255, 0), 2)
        cv2.putText(image, f"{class_id} {score:.2f}", box[:2], 0, 0.5, (0, 255, 0))
    cv2.imwrite("opencv.jpg", image)
