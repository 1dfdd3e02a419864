"""Write YOLO11n-pose's predictions for a COCO label file, as a COCO results list.

    PYTHON yolo_coco_worker.py WEIGHTS IMAGE_PATHS_JSON RESULTS_JSON

PYTHON has ultralytics. IMAGE_PATHS_JSON maps each image id to its path.
"""

import json
import os
import sys
from pathlib import Path

MIN_SCORE = 0.001  # Ultralytics' own threshold for validation

if __name__ == "__main__":
    os.environ |= {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false"}
    from ultralytics import YOLO

    weights_path, index_path, results_path = map(Path, sys.argv[1:])
    model, results = YOLO(weights_path), []
    for image_id, image_path in json.loads(index_path.read_text()).items():
        (prediction,) = model(image_path, imgsz=640, conf=MIN_SCORE, verbose=False)
        results += [
            {
                "image_id": int(image_id),
                "category_id": 1,
                "keypoints": keypoints.ravel().tolist(),
                "score": float(score),
            }
            for keypoints, score in zip(
                prediction.keypoints.data, prediction.boxes.conf, strict=True
            )
        ]
    results_path.write_text(json.dumps(results))
