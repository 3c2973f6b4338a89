"""Run by another Python: for each ONNX file, each runtime's probabilities for the images in a .npy file."""

import json
import sys

import cv2
import numpy as np
import onnxruntime
import openvino

images, found = np.load(sys.argv[1]), {}
for file in sys.argv[2:]:
    session, network = (
        onnxruntime.InferenceSession(file),
        cv2.dnn.readNetFromONNX(file) if "float" in file else None,
    )
    compiled = openvino.Core().compile_model(file, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    runtimes = {"onnxruntime": session.run(None, {"images": images})[0], "openvino": compiled(images)[0]}
    if network:
        runtimes["opencv"] = np.concatenate(
            [network.setInput(own[None]) or network.forward() for own in images]
        )
    found[file] = {name: own.tolist() for name, own in runtimes.items()}
print(json.dumps(found))
