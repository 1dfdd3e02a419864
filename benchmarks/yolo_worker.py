"""YOLO11n-pose. It runs in a separate environment that has ultralytics, onnx and onnxruntime.

The arguments are the weight file, the input size, the runtime and its thread count. Each line of
input is a JSON list of image paths. For each, it prints a JSON list of every image's poses, of 17
joints each, in descending order of score.
"""

import json
import os
import shutil
import sys
import tempfile

os.environ |= {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false"}
# Ultralytics logs to standard output, which is reserved for the responses.
response_stream, sys.stdout = sys.stdout, sys.stderr

import onnxruntime
import torch
from ultralytics import YOLO


def main() -> None:
    weights_path, input_size, runtime, thread_count = sys.argv[1:]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(thread_count)
    # Idle threads must not spin while another method is being timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    create_session = onnxruntime.InferenceSession
    onnxruntime.InferenceSession = lambda path, *_, **__: create_session(path, options)
    with tempfile.TemporaryDirectory() as directory:
        model = YOLO(shutil.copy(weights_path, directory))
        if runtime == "onnxruntime":
            model = YOLO(model.export(format="onnx", dynamic=True, simplify=False), task="pose")
        for paths in map(json.loads, sys.stdin):
            torch.set_num_threads(int(thread_count))
            results = (model(path, imgsz=int(input_size), verbose=False)[0] for path in paths)
            poses = [result.keypoints.xy.tolist() for result in results]
            print(json.dumps(poses), file=response_stream, flush=True)


if __name__ == "__main__":
    main()
