"""An image as a person who labels it should see it."""

from PIL import ExifTags, Image, ImageOps

from dnc_ext.data.decode import read_file
from dnc_ext.data.decode.raster import Request
from dnc_ext.data.image_set import ImageSet
from dnc_ext.errors import failing_as


def picture_of(
    images: ImageSet, position: int, most: int, as_stored: bool
) -> tuple[Image.Image, bool]:
    """Upright, in the image's own shape and at `most` so many pixels a side; and whether the file
    is an ordinary picture too. `as_stored`: no bands or range were chosen.
    """
    (file,), request = images.subset([position]).paths, Request(most)
    assert file
    with failing_as(f"cannot read the image {file}", Exception), request.held:
        raster = read_file(file, request)
    assert raster
    if as_stored and isinstance(stored := raster.samples, Image.Image):
        picture = stored.convert("RGBA" if stored.has_transparency_data else "RGB")
        picture.thumbnail((most, most))
        picture = Image.frombytes(picture.mode, picture.size, picture.tobytes())  # pixels alone
        picture.getexif()[ExifTags.Base.Orientation] = raster.orientation
        return ImageOps.exif_transpose(picture), True
    width, height = raster.size[::-1] if raster.orientation > 4 else raster.size  # 5 to 8 turn it
    side = max(8, min(max(width, height), most))
    shape = [max(1, round(extent * side / max(width, height))) for extent in (width, height)]
    return Image.fromarray(images.read(position, side)).resize((shape[0], shape[1])), False
