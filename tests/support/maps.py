"""GeoTIFFs, as GDAL writes them."""

import rasterio
from rasterio.transform import Affine

NORTH_UP = Affine(10, 0, 500_000, 0, -10, 4_200_000)


def write_with_gdal(path, values, transform=NORTH_UP, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    bands, height, width = values.shape
    form = {"count": bands, "height": height, "width": width, "dtype": values.dtype}
    with rasterio.open(path, "w", "GTiff", crs="EPSG:32630", transform=transform, **form, **options) as file:
        file.write(values)
    return path
