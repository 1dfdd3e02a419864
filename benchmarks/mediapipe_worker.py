"""MediaPipe Pose "full". It runs in a separate environment: its protobuf is too old for Orbax.

The arguments are joint names. Each line of input is JSON: a list of image paths, or the path of a
video. For each, it prints a JSON list with a pose, or null, for every image or frame.
"""

import json
import sys
from collections.abc import Iterator

import cv2
import numpy as np
from mediapipe.python.solutions import pose


def estimate_pose(image: np.ndarray, estimator: pose.Pose) -> list[list[float]] | None:
    if not (result := estimator.process(cv2.cvtColor(image, cv2.COLOR_BGR2RGB)).pose_landmarks):
        return None
    landmarks = (result.landmark[pose.PoseLandmark[name.upper()]] for name in sys.argv[1:])
    return [[landmark.x * image.shape[1], landmark.y * image.shape[0]] for landmark in landmarks]


def iterate_frames(video_path: str) -> Iterator[np.ndarray]:
    capture = cv2.VideoCapture(video_path)
    while (frame := capture.read()[1]) is not None:
        yield frame


def main() -> None:
    image_estimator = pose.Pose(static_image_mode=True, model_complexity=1)
    video_estimator = pose.Pose(static_image_mode=False, model_complexity=1)
    for request in map(json.loads, sys.stdin):
        if isinstance(request, str):
            poses = [estimate_pose(frame, video_estimator) for frame in iterate_frames(request)]
        else:
            poses = [estimate_pose(cv2.imread(path), image_estimator) for path in request]
        print(json.dumps(poses), flush=True)


if __name__ == "__main__":
    main()
