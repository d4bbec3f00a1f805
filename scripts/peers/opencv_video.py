"""The usual OpenCV 4 video script: CFG WEIGHTS VIDEO THREADS writes a drawn copy."""

import sys

import cv2
from netdesc import describe

cfg, weights, source, threads = sys.argv[1:]
cv2.setNumThreads(int(threads))
model = cv2.dnn_DetectionModel(cv2.dnn.readNetFromDarknet(cfg, weights))
model.setInputParams(scale=1 / 255, size=describe(cfg)[0][:0:-1], swapRB=True)
video, writer = cv2.VideoCapture(source), None
while (frame := video.read()[1]) is not None:
    for class_id, score, box in zip(*model.detect(frame, 0.25, 0.45), strict=True):
        cv2.rectangle(frame, box, (0, 255, 0), 2)
        cv2.putText(frame, f"{class_id} {score:.2f}", box[:2], 0, 0.5, (0, 255, 0))
    if writer is None:
        codec, rate = cv2.VideoWriter_fourcc(*"mp4v"), video.get(cv2.CAP_PROP_FPS)
        writer = cv2.VideoWriter("opencv.mp4", codec, rate, frame.shape[1::-1])
    writer.write(frame)
writer.release()
