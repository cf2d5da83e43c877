"""What needs onnxruntime: quantising an ONNX file, and trying one on images."""

import os
import statistics
import tempfile
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from torch import Tensor

from dnc_ext.data.decode.raster import from_extra
from dnc_ext.errors import DncError, first_line
from dnc_ext.inference.export.onnx_file import serialized
from dnc_ext.inference.prediction import Classifier


@dataclass(frozen=True)
class Verification:
    """How a file ran in onnxruntime on this CPU, beside `embed` and `predict`."""

    images: int
    bytes: int
    milliseconds: float  # for an image, in the median batch
    cosine: float  # between its features and ours, on average
    agreement: float | None  # the percentage of images that got our class; None without a support


def require_runtime() -> ModuleType:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    return from_extra("onnxruntime", "int8", "running onnxruntime for --int8 or --verify")


def quantized(file: bytes, batches: Iterable[Tensor]) -> bytes:
    """The convolutions in 8 bits, with a scale for each filter. `batches` give the ranges."""
    require_runtime()
    from onnxruntime.quantization import QuantType, quant_utils, quantize_static

    feeds = ({"images": batch.numpy()} for batch in batches)
    model = onnx.load_from_string(file)
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    quant_utils.add_pre_process_metadata(model)  # torch has folded what there is to fold
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, path := Path(folder, "model.onnx"))
        try:
            quantize_static(
                path,
                path,
                SimpleNamespace(get_next=lambda: next(feeds, None)),
                op_types_to_quantize=["Conv", "Relu"],  # a ReLU becomes its convolution's range
                per_channel=True,
                reduce_range=True,  # or sums saturate on an x86 processor without VNNI
                activation_type=QuantType.QUInt8,
            )
        except (DncError, OSError, MemoryError):
            raise
        except Exception as error:  # onnxruntime's errors share no base class
            raise DncError(f"cannot quantise this model: {first_line(error)}") from error
        model = onnx.load(path)
    onnx.helper.set_model_props(model, metadata | {"quantized": "int8"})
    return serialized(model)


def verified(
    file: bytes, batches: Iterable[Tensor], features: Tensor, classifier: Classifier | None
) -> Verification:
    """`features` (N, d) are ours, of the images in `batches`."""
    runtime, outputs, seconds = require_runtime(), list[list[np.ndarray]](), []
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = runtime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    for batch in batches:
        if not outputs:
            session.run(None, {"images": batch.numpy()})  # the first call allocates
        started = time.perf_counter()
        outputs.append(session.run(None, {"images": batch.numpy()}))
        seconds.append((time.perf_counter() - started) / len(batch))
    found = [torch.from_numpy(np.concatenate(parts)) for parts in zip(*outputs, strict=True)]
    same = found[0].argmax(1) == classifier.best(features)[1] if classifier else None
    return Verification(
        images=len(features),
        bytes=len(file),
        milliseconds=1000 * statistics.median(seconds),
        cosine=F.cosine_similarity(found[-1], features).mean().item(),
        agreement=None if same is None else 100 * same.double().mean().item(),
    )
