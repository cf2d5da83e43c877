"""Where a file of rasterio's lies on the ground, and how large its pixels are there."""

from typing import Any

import numpy as np

LONGITUDES = "EPSG:4326"  # of RPCs
BODY = "datum", "ellps", "R", "a", "b", "rf", "f"  # what gives a planet's shape in PROJ's terms


def placement(dataset: Any) -> dict[str, Any]:
    """The options of `rasterio.open` that put a new file of the same size in the same place."""
    from rasterio.crs import CRS

    points, their_crs = dataset.gcps
    if not dataset.transform.is_identity:
        place = {"crs": dataset.crs, "transform": dataset.transform}
    elif points:  # rasterio writes no points without a CRS, but takes an empty one
        place = {"crs": their_crs or CRS(), "gcps": points}
    else:
        place = {"crs": dataset.crs}
    return place | {"rpcs": dataset.rpcs}


def pixel_metres(dataset: Any, row: float | None = None) -> np.ndarray | None:
    """The middle pixel's width and height on the ground, or that of a `row`'s, if the file tells.

    They are measured between points in space, since a degree has no one length, and a metre of
    Web Mercator is half a metre in Oslo.
    """
    from rasterio import errors, transform, warp
    from rasterio._err import CPLE_BaseError  # which rasterio raises, and exports nowhere else

    place = placement(dataset)
    rows = (dataset.height / 2 if row is None else row) + np.r_[0, 0, 1]
    columns = dataset.width / 2 + np.r_[0, 1, 0]
    try:
        if (crs := place["crs"]) and (mapping := place.get("transform") or place.get("gcps")):
            xs, ys = transform.xy(mapping, rows, columns)
        elif rpcs := place["rpcs"]:
            # By default, the inverse of RPCs is only found to a tenth of a pixel.
            with transform.RPCTransformer(rpcs, RPC_PIXEL_ERROR_THRESHOLD=1e-4) as inverse:
                xs, ys = inverse.xy(rows, columns, [rpcs.height_off] * 3)
            crs = warp.CRS.from_string(LONGITUDES)
        else:
            return None
        if crs.is_geographic or crs.is_projected:
            body = {key: value for key, value in crs.to_dict().items() if key in BODY}
            points = np.array(warp.transform(crs, {"proj": "geocent", **body}, xs, ys, [0] * 3))
        else:  # a site's own grid
            points = np.array([xs, ys]) * crs.units_factor[1]
    except (CPLE_BaseError, errors.CRSError, errors.TransformError):
        return None  # its coordinates are not of its CRS, or it has too few points
    sides = np.linalg.norm(points[:, 1:] - points[:, :1], axis=0)
    return sides if np.isfinite(sides).all() and sides.all() else None


def mapping_of(dataset: Any) -> Any:
    """Its transform, control points or RPCs. None if it has no place."""
    place = placement(dataset)
    return place.get("transform") or place.get("gcps") or place["rpcs"] or None


def crs_of(dataset: Any) -> Any:
    """That of its transform, control points or RPCs. None if it has none."""
    place = placement(dataset)
    return place["crs"] or (LONGITUDES if place["rpcs"] else None)


def crs_name(crs: Any) -> str:
    """Its code, or else the name that its definition begins with."""
    text = str(crs or "no CRS")
    return text.split('"')[1] if '["' in text else text


def to_pixels(dataset: Any, crs: str | None, points: np.ndarray) -> np.ndarray | None:
    """(N, 2) columns and rows for x and y in `crs`. They are not finite where the file's own CRS
    does not reach. None if the file has no place. Where one side lacks a CRS, it has the other's.
    """
    from rasterio import transform
    from rasterio.crs import CRS

    if (mapping := mapping_of(dataset)) is None:
        return None
    if crs and (own := crs_of(dataset)):
        # GeoJSON is in degrees by its standard, so one in metres has none that could be.
        possible = (np.abs(points[:, 1]) <= 90) | (not CRS.from_user_input(crs).is_geographic)
        given, points = points[possible], np.full(points.shape, np.nan)
        points[possible] = _reprojected(given, crs, own)
    pixels, finite = np.full(points.shape, np.nan), np.isfinite(points).all(1)
    if finite.any():
        heights = np.full(finite.sum(), getattr(mapping, "height_off", 0))
        rows, columns = transform.rowcol(mapping, *points[finite].T, zs=heights, op=np.positive)
        pixels[finite] = np.column_stack([columns, rows])
    return pixels


def _reprojected(points: np.ndarray, crs: Any, to: Any) -> np.ndarray:
    """One impossible point fails the whole call, so the others are found by halving."""
    from rasterio import warp
    from rasterio._err import CPLE_BaseError

    try:
        return np.transpose(warp.transform(crs, to, *points.T))
    except CPLE_BaseError:
        if len(points) == 1:
            return np.full((1, 2), np.nan)
        return np.concatenate([_reprojected(half, crs, to) for half in np.array_split(points, 2)])
