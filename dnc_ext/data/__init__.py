"""Image sets: finding, decoding and splitting them."""

from dnc_ext.data.class_split import split_classes
from dnc_ext.data.image_set import Images, ImageSet, as_image_set, normalize
from dnc_ext.data.loading import load_digits, load_images
from dnc_ext.data.pixel_store import PixelStore

__all__ = [
    "ImageSet",
    "Images",
    "PixelStore",
    "as_image_set",
    "load_digits",
    "load_images",
    "normalize",
    "split_classes",
]
