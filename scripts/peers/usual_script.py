"""The usual cv2.dnn script, with either loader: opencv|darkpy CFG WEIGHTS FOLDER THREADS.

It prints the boxes in the folder's first 200 photos, and then the seconds that they took.
"""

import os
import sys
import time
from pathlib import Path

import cv2
import numpy as np
from netdesc import describe

loader, cfg, weights, folder, threads = sys.argv[1:]
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(threads)])
if loader == "darkpy":
    from darkpy.compat import dnn
else:
    dnn = cv2.dnn
net, size = dnn.readNetFromDarknet(cfg, weights), describe(cfg)[0][:0:-1]
began = time.perf_counter()
for path in sorted(Path(folder).glob("*.jpg"))[:200]:
    image = cv2.imread(str(path))
    net.setInput(cv2.dnn.blobFromImage(image, 1 / 255, size, swapRB=True))
    boxes, confidences = [], []
    for output in net.forward(net.getUnconnectedOutLayersNames()):
        for row in output:
            scores = row[5:]
            class_id = np.argmax(scores)
            if scores[class_id] > 0.5:
                x, y, width, height = row[:4] * (image.shape[1::-1] * 2)
                boxes.append([int(x - width / 2), int(y - height / 2), int(width), int(height)])
                confidences.append(float(scores[class_id]))
    print([boxes[index] for index in cv2.dnn.NMSBoxes(boxes, confidences, 0.5, 0.4)])
print(time.perf_counter() - began)
