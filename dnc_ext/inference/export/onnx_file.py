"""One ONNX file that holds the normalisation, the model and any classifier."""

import json
import warnings

import onnx
import torch
from torch import Tensor, nn

from dnc_ext import models
from dnc_ext.errors import DncError, InputError, first_line
from dnc_ext.inference.classifier import Classifier
from dnc_ext.inference.export.instructions import instructions
from dnc_ext.inference.familiarity import structure_of

OPSET = 18
MAX_BYTES = 2**31  # protobuf's limit


def input_of(pixels: Tensor, spec: models.InputSpec) -> Tensor:
    """What the file takes for decoded images (N, size, size, C)."""
    values = pixels / torch.iinfo(pixels.dtype).max
    if spec.format > 1:
        black, white = torch.tensor(spec.file_range).T
        values = black.lerp(white, values)
    return values.permute(0, 3, 1, 2).contiguous()


class _Deployed(nn.Module):
    """(N, C, size, size) → features (N, d); with a classifier, between its probabilities
    (N, classes) and how unfamiliar each image is (N,)."""

    def __init__(self, model: nn.Module, classifier: Classifier | None) -> None:
        super().__init__()
        self.model, self.classifier = model, classifier
        self.backbone, self.read_out = models.backbone_of(model), models.read_out_of(model)
        self.positions = self.read_out.positions if self.read_out else []
        spec = models.input_spec_of(model)
        self.raw = spec.format > 1
        self.scale, self.shift = spec.affine()[:, :, None, None].unbind()
        self.black, self.white = torch.tensor(spec.file_range).T[:, :, None, None].contiguous()

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        if self.raw:
            images = (images - self.black) / (self.white - self.black)
            images = images.masked_fill(images.isnan(), 0).clamp(0, 1)
        x = images * self.scale + self.shift
        if self.read_out is None:
            features = models.features(self.model, x)
        else:
            features = self.read_out(self.backbone.describe(self.model, x, self.positions))
        if self.classifier is None:
            return (features,)
        unfamiliar = self.classifier.familiarity.scores(features, structure_of(x))
        return self.classifier.layer(features), features, unfamiliar


def onnx_file(model: nn.Module, classifier: Classifier | None) -> bytes:
    """Of a merged model on the CPU. docs/formats.md specifies it."""
    if sum(tensor.nbytes for tensor in model.state_dict().values()) >= MAX_BYTES:
        raise InputError("the model's weights are past the 2 GiB that one ONNX file can hold")
    size = (spec := models.input_spec_of(model)).size
    example = torch.zeros(2, spec.channels, size, size)  # a batch of one would be taken as fixed
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # of torch's own calls
            program = torch.onnx.export(
                _Deployed(model, classifier).eval(),
                (example,),
                input_names=["images"],
                output_names=["probabilities", "features", "unfamiliar"]
                if classifier
                else ["features"],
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
    metadata = {"dnc_ext.format": spec.format, "size": size, **instructions(spec)}
    if classifier:
        metadata["classes"] = classifier.classes
        metadata |= {"multi_label": True} if classifier.layer.multi_label else {}
    for key, value in metadata.items():
        program.model.metadata_props[key] = value if isinstance(value, str) else json.dumps(value)
    return serialized(program.model_proto)


def serialized(model: onnx.ModelProto) -> bytes:
    """With the lowest IR version that has its operators: a runtime refuses any above its own."""
    model.ir_version = onnx.helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
    for part in model.graph, *model.graph.input, *model.graph.output, *model.graph.value_info:
        part.ClearField("metadata_props")  # torch's notes, which came with version 10
    return model.SerializeToString()
