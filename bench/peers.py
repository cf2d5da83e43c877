"""The stock ways to run a model on a CPU, each at its best settings and with torch's threads.

Each gives a function from normalised images (N, 3, H, W) to their features.
"""

import copy
import os
import sys

import numpy as np
import timm
import torch

from dnc_ext.ops.build import targets

# Neither may report on the benchmark to its maker.
sys.modules["openvino_telemetry"] = None
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def has_bfloat16():
    return targets.cpu_isa() == "avx512_bf16"


def backbone(name):
    """With random weights, and no residual branch that starts at zero."""
    torch.manual_seed(0)
    options = {"zero_init_last": False} if "resnet" in name else {"ls_init_value": 0.3}
    model = timm.create_model(name, num_classes=0, **options).eval()
    return model.to(memory_format=torch.channels_last)


def export(model, shape, path):
    torch.onnx.export(model, (torch.zeros(shape),), path, dynamo=False)
    return str(path)


def openvino(path, batch, precision):
    """Batches run side by side, which beats its setting for latency."""
    import openvino

    settings = {
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "INFERENCE_PRECISION_HINT": {"float32": "f32", "bfloat16": "bf16"}[precision],
        "PERFORMANCE_HINT": "THROUGHPUT",
    }
    queue = openvino.AsyncInferQueue(openvino.Core().compile_model(path, "CPU", settings))

    def run(images):
        parts = [None] * (len(images) // batch)
        queue.set_callback(lambda done, i: parts.__setitem__(i, done.output_tensors[0].data.copy()))
        for i, part in enumerate(images.split(batch)):
            queue.start_async(part.numpy(), i, share_inputs=True)
        queue.wait_all()
        return torch.from_numpy(np.concatenate(parts))

    return run


def onnxruntime(path, batch):
    """In float32: it has no bfloat16 convolution for x86."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Idle threads that spin would slow the next runner.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    name = session.get_inputs()[0].name

    def run(images):
        parts = [session.run(None, {name: part.numpy()})[0] for part in images.split(batch)]
        return torch.from_numpy(np.concatenate(parts))

    return run


def stock_torch(model, batch, precision):
    dtype = getattr(torch, precision)
    model = copy.deepcopy(model).to(dtype)

    @torch.inference_mode()
    def run(images):
        parts = (x.to(dtype, memory_format=torch.channels_last) for x in images.split(batch))
        return torch.cat([model(part) for part in parts]).float()

    return run
