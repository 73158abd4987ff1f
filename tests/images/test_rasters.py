"""Rasters that GDAL wrote, checked by reading the results with GDAL."""

import io
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import cv2
import numpy as np
import pytest
import rasterio
import rasterio.shutil
from PIL import Image
from rasterio.control import GroundControlPoint
from rasterio.enums import ColorInterp, Resampling
from rasterio.rpc import RPC

from tests.bulk.inline import replace_ray_with_inline_worker
from tests.images.files import (
    ASCII,
    build_page,
    build_tiff,
    compute_psnr,
    decode_with_vips,
    encode_file,
    read_tiff_pages,
)
from tests.support import create_hazy_scene, create_scene, run_cli
from unhaze import Dehazer, images
from unhaze.errors import ConfigError, ImageError, ImageTooLargeError, UnsupportedImageError
from unhaze.images.rasters import reading
from unhaze.inference.depth import open_depth_engine
from unhaze.media import raster, raster_correction
from unhaze.media.process import process_bytes, process_file
from unhaze.media.streams import MemorySource, MemoryTarget
from unhaze.options import DehazeOptions, FileOptions

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

HAZY = create_hazy_scene(200, 272)
EXTRA = np.random.default_rng(0).integers(1, 255, (200, 272, 3), np.uint8)
GEOREFERENCING = {"crs": "EPSG:32632", "transform": rasterio.Affine(0.05, 0, 465000, 0, -0.05, 5247000)}
TILED = {"tiled": True, "blockxsize": 64, "blockysize": 32}
FORCED = DehazeOptions(force=True)


def write_raster(pixels, edit=None, driver="GTiff", **options):
    """Return a file of `pixels` (H, W, C). `edit` is called with the open dataset."""
    height, width, count = pixels.shape
    profile = {"width": width, "height": height, "count": count, "dtype": pixels.dtype}
    with rasterio.MemoryFile() as file:
        with file.open(driver=driver, **profile | GEOREFERENCING | options) as dataset:
            dataset.write(pixels.transpose(2, 0, 1))
            if edit:
                edit(dataset)
        return file.read()


def read_pixels(content, **options):
    with rasterio.open(io.BytesIO(content), **options) as dataset:
        return dataset.read().transpose(1, 2, 0)


def describe_raster(content):
    """Return everything that GDAL reports, except the pixels."""
    with rasterio.open(io.BytesIO(content)) as dataset:
        names = ("descriptions", "scales", "offsets", "units", "colorinterp", "mask_flag_enums", "rpcs")
        return {
            **dataset.profile,
            **{name: getattr(dataset, name) for name in names},
            "nodata": repr(dataset.nodata),
            "gcps": (
                [(point.row, point.col, point.x, point.y) for point in dataset.gcps[0]],
                dataset.gcps[1],
            ),
            "tags": [dataset.tags(band) for band in (0, *dataset.indexes)],
            "structure": [dataset.tags(band, "IMAGE_STRUCTURE") for band in (0, 1)],
            "overviews": dataset.overviews(1),
            "masks": dataset.read_masks().tobytes(),
        }


def compute_max_difference(first, second):
    return np.abs(first.astype(float) - second).max()


@pytest.fixture(scope="module")
def expected(engine):
    return engine.dehaze(HAZY, options=FORCED, layout="plain").pixels


@pytest.fixture(params=["whole", "regions"])
def processing_mode(request, monkeypatch):
    """With `regions`, a small raster is processed as a large one is: in several regions and windows."""
    if request.param == "regions":
        for module in (raster, raster_correction):
            monkeypatch.setattr(module, "REGION_SIDE", 200)
        monkeypatch.setattr(reading, "_WINDOW_BYTES", 2**15)
        monkeypatch.setattr(reading, "_MIN_WINDOW_HEIGHT", 64)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"interleave": "band", "compress": "lzw", "predictor": 2},
        {"interleave": "band", "compress": "zstd", **TILED},
        {"compress": "lerc_deflate", **TILED},
        {"compress": "lzma", "bigtiff": "yes", "endianness": "big"},
        {"compress": "packbits", "blockysize": 200},
    ],
    ids=lambda options: options.get("compress", "none"),
)
def test_the_layout_is_kept_and_other_bands_are_copied(dehaze, expected, options):
    source = write_raster(np.dstack([EXTRA[..., :1], HAZY[..., ::-1], EXTRA[..., 1:]]), **options)
    result = dehaze(source, bands="4,3,2")
    assert (describe_raster(result.content), result.notes) == (describe_raster(source), ())
    assert result.content[:4] == source[:4]
    pixels = read_pixels(result.content)
    assert np.array_equal(pixels[..., [0, 4, 5]], EXTRA)
    assert compute_max_difference(pixels[..., [3, 2, 1]], expected) <= 1


@pytest.mark.parametrize("driver", ["GTiff", "COG"])
@pytest.mark.parametrize(
    "options",
    [{"compress": "jpeg"}, {"compress": "webp"}, {"compress": "deflate", "predictor": 2}],
    ids=lambda options: options["compress"],
)
def test_overviews_are_rebuilt_and_a_cog_stays_one(engine, dehaze, driver, options):
    def add_overviews(dataset):
        dataset.write_mask(np.arange(272) > np.full((200, 1), 15))
        if driver == "GTiff":
            dataset.build_overviews([2, 4], Resampling.average)

    source = write_raster(
        HAZY, add_overviews, driver, **options | ({"blocksize": 128} if driver == "COG" else TILED)
    )
    result = dehaze(source).content
    assert describe_raster(result) == describe_raster(source)
    assert len(result) < 2 * len(source)
    pixels = read_pixels(result)[:, 16:]
    assert compute_psnr(pixels, engine.dehaze(read_pixels(source)[:, 16:], options=FORCED).pixels) > 22
    reduced = cv2.resize(pixels, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    assert compute_psnr(read_pixels(result, overview_level=0)[:, 8:], reduced) > 24
    if (
        driver == "COG"
    ):  # all directories come first, and the smallest overview's tiles come before the others
        pages = read_tiff_pages(result)
        first_tiles = [page["tags"][324]["data"][0] for page in pages if page["tags"][262]["data"] != [4]]
        assert max(page["offset"] for page in pages) < first_tiles[-1]
        assert first_tiles == sorted(first_tiles, reverse=True)


@pytest.mark.parametrize("driver", ["GTiff", "COG"])
def test_georeferencing_and_band_metadata_are_kept_and_statistics_are_dropped(dehaze, driver):
    def build_source(**statistics):
        def add_metadata(dataset):
            dataset.descriptions, dataset.units = ("Blue", "Green", "Red", "NIR <842>"), ["W/m2"] * 4
            dataset.scales, dataset.offsets = [1e-4] * 4, [-0.1] * 4
            dataset.update_tags(FLIGHT="7", AREA_OR_POINT="Point")
            dataset.update_tags(2, WAVELENGTH="560", **statistics)

        points = [
            GroundControlPoint(row, column, 8 + column, 47 - row) for row, column in [(0, 0), (9, 0), (0, 9)]
        ]
        scalars = {
            f"{name}_{kind}": 1.5
            for name in ("height", "lat", "long", "line", "samp")
            for kind in ("off", "scale")
        }
        lists = {f"{name}_{kind}_coeff": [0.5] * 20 for name in ("line", "samp") for kind in ("num", "den")}
        bands = np.dstack([HAZY[..., ::-1], EXTRA[..., 0]]).astype(np.uint16) * 16
        return write_raster(
            bands, add_metadata, driver, transform=None, gcps=points, rpcs=RPC(**scalars, **lists)
        )

    result = dehaze(build_source(STATISTICS_MEAN="3000", STATISTICS_MAXIMUM="4000")).content
    assert describe_raster(result) == describe_raster(build_source())
    assert np.array_equal(read_pixels(result), read_pixels(dehaze(build_source(), bands="3,2,1").content))


@pytest.mark.parametrize(
    ("dtype", "scale", "options", "white_level"),
    [
        ("uint16", 4095, {"nbits": 12}, None),
        ("uint16", 1023, {}, None),
        ("uint16", 10_000, {}, 10_000),
        ("int16", 10_000, {"nodata": -9999}, 10_000),
        ("float32", 1, {"compress": "deflate", "predictor": 3}, None),
        ("float64", 3000, {}, 3000),
    ],
)
def test_each_sample_type_is_dehazed_within_its_range(
    engine, processing_mode, dtype, scale, options, white_level
):
    def dehaze_raster(source, white_level):
        options = DehazeOptions(force=True, white_level=white_level)
        return process_bytes(engine, source, options).raise_for_error().content

    source = write_raster((HAZY * (scale / 255) + 0.5 * (dtype[0] != "f")).astype(dtype), **options)
    result = dehaze_raster(source, white_level)
    assert describe_raster(result) == describe_raster(source)
    reference = read_pixels(dehaze_raster(write_raster(HAZY), None))
    assert np.abs(read_pixels(result) * (255 / scale) - reference).mean() < 1.5
    assert np.abs(reference - HAZY.astype(float)).mean() > 10


def test_reflectance_outside_its_range_is_not_clipped(dehaze):
    pixels = HAZY.astype(np.float32) / 255
    pixels[10, 10], pixels[20, 20] = 1.6, -0.3
    result = read_pixels(dehaze(write_raster(pixels)).content)
    assert result[10, 10].min() > 1.3 and result[20, 20].max() < 0


def build_partly_hidden_raster(kind, hidden_value):
    """Return a raster whose left 80 columns are hidden. Those that are not no-data hold `hidden_value`."""
    pixels, is_valid = HAZY.copy(), np.broadcast_to(np.arange(272) >= 80, (200, 272))
    pixels[:, :80] = hidden_value
    if kind == "mask":
        return write_raster(pixels, lambda dataset: dataset.write_mask(is_valid), **TILED)
    if kind == "nan":
        pixels = pixels.astype(np.float32) / 255
        pixels[:, :80, 1] = np.nan
        return write_raster(pixels, nodata=np.nan)
    pixels[:, :64], alpha = 0, np.full((200, 272), 255, np.uint8)
    alpha[:, 64:80] = 0
    if kind == "sparse":
        alpha[:, :64] = 0
    return write_raster(
        np.dstack([pixels, alpha]),
        nodata=0,
        sparse_ok=True,
        compress="deflate",
        alpha="yes",
        photometric="rgb",
        **TILED,
    )


@pytest.mark.parametrize("kind", ["mask", "nan", "no-data beside alpha", "sparse"])
def test_hidden_pixels_neither_affect_the_result_nor_change(dehaze, processing_mode, kind):
    sources = [build_partly_hidden_raster(kind, value) for value in (30, 250)]
    contents = [dehaze(source).content for source in sources]
    results = [read_pixels(content) for content in contents]
    assert np.array_equal(results[0][:, 80:], results[1][:, 80:])
    assert np.array_equal(results[1][:, :80], read_pixels(sources[1])[:, :80], equal_nan=True)
    assert not np.array_equal(results[1][:, 80:], read_pixels(sources[1])[:, 80:])
    assert describe_raster(contents[1]) == describe_raster(sources[1])
    if kind == "sparse":
        assert read_tiff_pages(contents[1])[0]["tags"][325]["data"][0] == 0


@pytest.mark.parametrize("kind", ["mask", "no-data beside alpha"])
def test_hidden_pixels_do_not_affect_a_depth_map_or_a_conversion(dehaze, kind):
    sources, depth_engine = (
        [build_partly_hidden_raster(kind, value) for value in (30, 250)],
        open_depth_engine(),
    )
    assert len({process_bytes(depth_engine, source).raise_for_error().content for source in sources}) == 1
    first, second = (decode_with_vips(dehaze(source, format="png").content) for source in sources)
    assert np.array_equal(first[:, 80:], second[:, 80:])
    assert np.array_equal(second[:, :80], read_pixels(sources[1])[:, :80])


@pytest.mark.parametrize("nodata", [40, 90])
def test_no_valid_sample_becomes_no_data(dehaze, expected, nodata):
    assert ((expected == nodata) & (nodata != HAZY)).any()
    result = read_pixels(dehaze(write_raster(HAZY, nodata=nodata)).content)
    assert np.array_equal(result == nodata, nodata == HAZY)


def test_bands_follow_the_colour_interpretation_and_ambiguity_names_the_option(dehaze, expected):
    def set_roles(dataset):
        dataset.colorinterp = [ColorInterp.blue, ColorInterp.green, ColorInterp.red, ColorInterp.undefined]

    bands = np.dstack([HAZY[..., ::-1], EXTRA[..., 0]])
    result = dehaze(write_raster(bands, set_roles, photometric="minisblack")).content
    assert compute_max_difference(read_pixels(result), np.dstack([expected[..., ::-1], EXTRA[..., 0]])) <= 1
    ambiguous = write_raster(bands, photometric="minisblack")
    for options in [{}, {"format": "png"}, {"bands": "5,2,1"}]:
        with pytest.raises(ImageError, match="--bands"):
            dehaze(ambiguous, **options)
    converted = decode_with_vips(dehaze(ambiguous, bands=(3, 2, 1), format="png").content)
    assert compute_max_difference(converted, expected) <= 1
    assert np.array_equal(
        read_pixels(dehaze(ambiguous, bands="2").content)[..., [0, 2, 3]], bands[..., [0, 2, 3]]
    )


@pytest.mark.parametrize("bands", ["1,2", "0,1,2", "1,1,2", "rgb", ""])
def test_invalid_bands_are_refused_by_name(bands):
    with pytest.raises(ConfigError, match="bands must be"):
        FileOptions(bands=bands)


@pytest.mark.parametrize(
    ("build_source", "error_class", "cause"),
    [
        (lambda: write_raster(HAZY.astype(np.float32)), ImageError, "--white-level"),
        (lambda: write_raster(HAZY.astype(np.int32)), UnsupportedImageError, "int32 samples"),
        (
            lambda: write_raster(HAZY[..., :1], nodata=0, photometric="palette"),
            UnsupportedImageError,
            "palette",
        ),
        (lambda: write_raster(HAZY, **TILED)[:-9000], ImageError, "damaged"),
        (
            lambda: write_raster(HAZY, compress="zstd").replace(b"\x28\xb5\x2f\xfd", bytes(4)),
            ImageError,
            "damaged",
        ),
        (lambda: write_raster(np.zeros((1100, 1000, 1), np.uint8)), ImageTooLargeError, "--max-pixels"),
    ],
)
def test_a_raster_that_cannot_be_processed_is_refused_with_its_cause(
    dehaze, build_source, error_class, cause
):
    with pytest.raises(error_class, match=cause):
        dehaze(build_source(), max_pixels=1_000_000)


def test_gdal_follows_no_reference_to_another_file(engine):
    requested_paths = []

    class RecordingHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            requested_paths.append(self.path)
            self.send_error(404)

        do_HEAD = do_GET

    with HTTPServer(("127.0.0.1", 0), RecordingHandler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        url = f"/vsicurl/http://127.0.0.1:{server.server_port}/other.tif"
        item = f'<GDALMetadata><Item name="overview_file" domain="OVERVIEWS">{url}</Item></GDALMetadata>'
        sources = [
            build_tiff([build_page(encode_file(HAZY, "tiff"), {42112: (ASCII, item)})]),
            f'<VRTDataset rasterXSize="9" rasterYSize="9"><SourceFilename>{url}</SourceFilename>'.encode(),
        ]
        reasons = [process_bytes(engine, source, name="a.tif").reason for source in sources]
        server.shutdown()
    assert ("OVERVIEW_FILE" in reasons[0], "not an image" in reasons[1], requested_paths) == (True, True, [])


def test_a_clear_raster_is_copied_and_its_tags_can_be_stripped(engine, processing_mode):
    source, unchanged = write_raster(HAZY, nodata=0), DehazeOptions(strength=0)
    result = process_bytes(engine, source, unchanged)
    assert (result.status, result.content) == ("clear", source)
    stripped = process_bytes(engine, source, unchanged, FileOptions(strip_metadata=True)).content
    assert (describe_raster(stripped)["crs"], describe_raster(stripped)["nodata"]) == (None, "0.0")
    assert np.array_equal(read_pixels(stripped), HAZY)


def test_no_window_or_region_edge_shows_under_even_haze(engine, monkeypatch):
    def dehaze_raster(**layout):
        source, target, fractions = MemorySource(write_raster(hazy, **layout)), MemoryTarget(), []
        process_file(engine, source, target, FORCED, on_progress=fractions.append).raise_for_error()
        assert fractions == sorted(fractions) and fractions[-1] > 0.9
        return read_pixels(target.content)

    # The flat stripes show any step in the correction, which the scene's own edges would hide.
    hazy = (create_scene(601, 903) * 0.5 + 105).astype(np.uint16) * 257
    hazy[300:304], hazy[:, 350:354] = (40_000, 41_000, 42_000), (40_000, 41_000, 42_000)
    for module in (raster, raster_correction):
        monkeypatch.setattr(module, "REGION_SIDE", 400)
    in_one_window = dehaze_raster()
    monkeypatch.setattr(reading, "_WINDOW_BYTES", 2**17)
    monkeypatch.setattr(reading, "_MIN_WINDOW_HEIGHT", 64)
    for layout in [TILED, {"blockysize": 7}]:
        assert compute_max_difference(dehaze_raster(**layout), in_one_window) <= 1
    for stripe, region_edges in [
        (in_one_window[302], [252, 400, 504, 652]),
        (in_one_window[:, 352], [204, 400]),
    ]:
        steps = np.abs(np.diff(stripe.astype(int), axis=0)).max(1)
        edge_indices = np.add.outer(region_edges, range(-3, 2)).ravel()
        assert steps[edge_indices].max() <= np.delete(steps, edge_indices).max()


def test_sidecars_follow_their_image_without_statistics(tmp_path):
    source_directory, output_directory = tmp_path / "in", tmp_path / "out"
    source_directory.mkdir()
    for name, driver in [("a.jpg", "JPEG"), ("b.png", "PNG")]:
        with rasterio.open(io.BytesIO(write_raster(HAZY))) as dataset:
            rasterio.shutil.copy(dataset, source_directory / name, driver=driver, worldfile="yes")
        with rasterio.open(source_directory / name) as dataset:
            dataset.stats()
    (source_directory / "a.wld").rename(source_directory / "a.JGW")
    assert b"STATISTICS" in (source_directory / "b.png.aux.xml").read_bytes()

    assert run_cli("dehaze", source_directory, "-o", output_directory, "--force") == 0
    results = [output_directory / "a.jpg", output_directory / "b.png"]
    results.append(Dehazer("ipc-fast", force=True)(source_directory / "a.jpg"))
    results.append(Dehazer("ipc-fast", format="png")(source_directory / "a.jpg", out=tmp_path / "converted"))
    for path in results:
        with rasterio.open(path) as dataset:
            assert (dataset.crs, dataset.tags(1)) == (GEOREFERENCING["crs"], {})
            assert dataset.transform.almost_equals(GEOREFERENCING["transform"])
    assert (tmp_path / "converted/a.jpg.PGW").read_bytes() == (source_directory / "a.JGW").read_bytes()

    assert run_cli("dehaze", source_directory, "-o", tmp_path / "stripped", "--strip-metadata") == 0
    assert sorted(path.name for path in (tmp_path / "stripped").glob("[!.]*")) == ["a.jpg", "b.png"]


@pytest.mark.slow
@pytest.mark.parametrize("command", [("dehaze", "-o"), ("bulk",)], ids=lambda command: command[0])
def test_a_raster_in_a_bucket_arrives_with_its_sidecars(bucket, monkeypatch, command):
    replace_ray_with_inline_worker(monkeypatch)
    files = {
        "map.tif": write_raster(HAZY, **TILED),
        "map.tfw": b"1\n0\n0\n-1\n0\n0\n",
        "map.prj": b"PROJCS[]",
    }
    # These sort between the sidecars' names, so that the listing needs a second page.
    for name, content in (files | {f"map.q{index}": b"" for index in range(105)}).items():
        (bucket / f"in/{name}").write(content)
    assert run_cli(command[0], bucket / "in", *command[1:], bucket / "out", "--force") == 0
    results = {name: (bucket / f"out/{name}").read() for name in files}
    assert describe_raster(results["map.tif"]) == describe_raster(files["map.tif"])
    assert [name for name in files if results[name] != files[name]] == ["map.tif"]


@pytest.mark.slow
def test_a_raster_in_a_file_is_not_bound_by_the_default_pixel_limit(engine, tmp_path):
    with rasterio.open(
        tmp_path / "large.tif",
        "w",
        width=20_000,
        height=16_000,
        count=1,
        dtype="uint8",
        sparse_ok=True,
        tiled=True,
        compress="zstd",
    ) as dataset:
        dataset.write(HAZY[..., 0], 1, window=((9000, 9200), (9000, 9272)))
    assert "--max-pixels" in process_bytes(engine, (tmp_path / "large.tif").read_bytes()).reason
    with rasterio.open(Dehazer("ipc-fast", force=True)(tmp_path / "large.tif")) as dataset:
        pixels = dataset.read(1, window=((8999, 9200), (9000, 9272)))
    assert not pixels[0].any() and pixels[1:].all() and not np.array_equal(pixels[1:], HAZY[..., 0])


def test_detection_reads_only_the_tags_and_a_failed_read_is_not_damage(engine, monkeypatch):
    class FailingReader(io.BytesIO):
        def read(self, size=-1):
            if self.tell() >= failing_offset:
                raise ConnectionResetError
            return super().read(size)

    source = MemorySource(write_raster(HAZY))
    failing_offset = read_tiff_pages(source.content)[0]["tags"][273]["data"][0]
    assert images.rasters.read_raster_directories(FailingReader(source.content))
    failing_offset = 8
    monkeypatch.setattr(MemorySource, "open_reader", lambda self: FailingReader(self.content))
    assert process_file(engine, source, MemoryTarget()).error_kind == "read_error"


def test_damage_that_is_found_while_writing_is_not_a_write_error(engine):
    content = write_raster(np.dstack([HAZY, EXTRA]), interleave="band", compress="zstd")
    offset = content.rindex(b"\x28\xb5\x2f\xfd")
    damaged = content[:offset] + bytes(4) + content[offset + 4 :]
    assert process_bytes(engine, damaged, FORCED, FileOptions(bands="1,2,3")).error_kind == "invalid_image"


def test_ordinary_tiff_photos_do_not_count_as_rasters():
    for mode in ("L", "LA", "RGB", "RGBA", "CMYK", "P"):
        content = encode_file(Image.fromarray(HAZY).convert(mode), "tiff")
        assert not images.rasters.is_raster(read_tiff_pages(content))
