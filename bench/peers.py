"""The stock ways to run a model on a CPU, each at its best settings and with torch's threads.

Each gives a function from normalised images (N, 3, H, W) to their features.
"""

import copy
import os
import sys

import numpy as np
import torch
from sklearn.datasets import load_sample_images
from torchvision.transforms import v2

from dnc_ext.models import input_spec_of, load_backbone, record_input_spec
from dnc_ext.ops.build import targets

# Neither may report on the benchmark to its maker.
sys.modules["openvino_telemetry"] = None
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

MODELS = {
    "ResNet-18": "resnet18.a1_in1k",
    "ResNet-50": "resnet50",
    "ConvNeXt-Tiny": "convnext_tiny.fb_in22k",
    "DINOv2-small": "vit_small_patch14_dinov2",
}
CALIBRATION_BATCHES = 4


def fastest_float():
    """Without the instructions, a peer's bfloat16 is slower than its float32."""
    return "bfloat16" if targets.cpu_isa() == "avx512_bf16" else "float32"


def backbone(title, size):
    model = load_backbone(MODELS[title]).eval()
    record_input_spec(model, input_spec_of(model, size))
    return model.to(memory_format=torch.channels_last)


def photos(count, size):
    """(count, 3, size, size) uint8: crops of the two photos that scikit-learn ships."""
    torch.manual_seed(0)
    whole = [torch.tensor(photo).permute(2, 0, 1) for photo in load_sample_images().images]
    crop = v2.RandomResizedCrop(size, (0.15, 1))
    return torch.stack([crop(whole[i % len(whole)]) for i in range(count)])


def export(model, shape, path):
    torch.onnx.export(model, (torch.zeros(shape),), path, dynamo=False)
    return str(path)


def openvino(path, batch, precision, calibration=None):
    """Batches run side by side, which beats its setting for latency.

    With images for a `calibration`, NNCF quantises it to int8, and `precision` is the rest's.
    """
    import openvino

    model = openvino.Core().read_model(path)
    if calibration is not None:
        import nncf

        batches = [part.numpy() for part in calibration.split(batch)[:CALIBRATION_BATCHES]]
        model = nncf.quantize(model, nncf.Dataset(batches), subset_size=len(batches))
    settings = {
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "INFERENCE_PRECISION_HINT": {"float32": "f32", "bfloat16": "bf16"}[precision],
        "PERFORMANCE_HINT": "THROUGHPUT",
    }
    queue = openvino.AsyncInferQueue(openvino.Core().compile_model(model, "CPU", settings))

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
