"""Image sets: finding, labeling, decoding and splitting them."""

from dnc_ext.data.class_split import split_classes
from dnc_ext.data.image_set import Images, ImageSet, as_image_set, as_labeled
from dnc_ext.data.labels.labels import Labels
from dnc_ext.data.loading import load_digits, load_images
from dnc_ext.data.pixel_store import PixelStore

__all__ = [
    "ImageSet",
    "Images",
    "Labels",
    "PixelStore",
    "as_image_set",
    "as_labeled",
    "load_digits",
    "load_images",
    "split_classes",
]
