"""One ONNX file that holds the normalisation, the model and any classifier."""

import json
import warnings

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dnc_ext import models
from dnc_ext.errors import DncError, InputError, first_line
from dnc_ext.inference.prediction import Classifier

FORMAT = 1
OPSET = 18
MAX_BYTES = 2**31  # protobuf's limit
RESIZE = (
    "Turn the image upright and convert it to 8-bit RGB. Resize all of it to {0}x{0}, without a "
    "crop, by antialiased bilinear interpolation: Pillow's image.resize(({0}, {0}), "
    "Image.BILINEAR). Divide by 255, and give float32 of shape (batch, 3, {0}, {0})."
)


class _Deployed(nn.Module):
    """(N, 3, size, size) from 0 to 1 → any probabilities (N, classes), and features (N, d)."""

    def __init__(self, model: nn.Module, classifier: Classifier | None) -> None:
        super().__init__()
        self.model, self.classifier = model, classifier
        inputs = models.preprocessing_of(model)
        self.mean, self.std = (torch.tensor(v).view(3, 1, 1) for v in (inputs.mean, inputs.std))

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        features = models.features(self.model, (images - self.mean) / self.std)
        if self.classifier is None:
            return (features,)
        logits = F.linear(features, self.classifier.weight, self.classifier.bias)
        return logits.softmax(1), features


def onnx_file(model: nn.Module, classifier: Classifier | None) -> bytes:
    """Of a merged model on the CPU. docs/formats.md specifies it."""
    if sum(tensor.nbytes for tensor in model.state_dict().values()) >= MAX_BYTES:
        raise InputError("the model's weights are past the 2 GiB that one ONNX file can hold")
    size = models.preprocessing_of(model).size
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # of torch's own calls
            program = torch.onnx.export(
                _Deployed(model, classifier).eval(),
                (torch.zeros(2, 3, size, size),),  # a batch of one would be taken as fixed
                input_names=["images"],
                output_names=["probabilities", "features"] if classifier else ["features"],
                dynamic_shapes=({0: torch.export.Dim("batch")},),
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = first_line(error.__cause__ or error)
        raise DncError(f"torch cannot convert this model to ONNX: {cause}") from error
    assert program is not None
    if (shape := program.model.graph.inputs[0].shape) and shape.is_static():
        raise DncError("torch cannot convert this model to ONNX for any batch size")
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    metadata = {"dnc_ext.format": str(FORMAT), "size": str(size), "resize": RESIZE.format(size)}
    if classifier:
        metadata["classes"] = json.dumps(classifier.classes)
    program.model.metadata_props.update(metadata)
    return program.model_proto.SerializeToString()
