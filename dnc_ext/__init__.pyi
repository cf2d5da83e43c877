from .adapt import Adapters as Adapters
from .adapt import divide as divide
from .adapt import load_adapter as load_adapter
from .adapt import load_model as load_model
from .adapt import merge as merge
from .adapt import prepare as prepare
from .adapt import save_adapter as save_adapter
from .data import load_images as load_images
from .fewshot import evaluate as evaluate
from .inference import Classifier as Classifier
from .inference import check as check
from .inference import embed as embed
from .inference import predict as predict
from .inference import suggest as suggest
from .inference.export import export as export
from .inference.maps.by_pixel import map_pixels as map_pixels
from .inference.maps.by_tile import map_scene as map_scene
from .inference.maps.fitting import fit_pixels as fit_pixels
from .inference.maps.pixel_classifier import PixelClassifier as PixelClassifier
from .inference.unusual import find_unusual as find_unusual
from .layers import AtomConv2d as AtomConv2d
from .layers import AtomLinear as AtomLinear
from .ops.conv.functional import atom_conv2d as atom_conv2d
from .ops.lasso import lasso as lasso
from .recipes import conform as conform
from .recipes import finetune as finetune

__version__: str
