import io
import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from miniatures import create_mask, create_surface, save_image
from PIL import ExifTags, Image

from coevoad import ImageError
from coevoad.io.intensity import IntensityRange
from coevoad.io.opening import read_display_size
from coevoad.io.reading import read_image

GRAY = np.add.outer(np.arange(40), 3 * np.arange(60)).astype(np.uint8) + 20
COLOR = np.stack([GRAY, GRAY[::-1], 255 - GRAY], 2)
PAGE = Image.fromarray(COLOR).resize((240, 160))
THUMBNAIL, OTHER_PAGE = PAGE.reduce(4), PAGE.rotate(180)


def encode_png(width, height, bit_depth, color_type, scanlines):
    def encode_chunk(chunk_type, data):
        return struct.pack(">I", len(data)) + chunk_type + data + struct.pack(">I", zlib.crc32(chunk_type + data))

    header = struct.pack(">IIBBBBB", width, height, bit_depth, color_type, 0, 0, 0)
    chunks = encode_chunk(b"IHDR", header), encode_chunk(b"IDAT", zlib.compress(scanlines)), encode_chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


def encode_ppm(samples, max_value):
    return b"P6 60 40 %d\n" % max_value + samples.astype(">u2").tobytes()


def encode_tiff(samples, photometric="rgb", **options):
    tifffile.imwrite(file := io.BytesIO(), samples, photometric=photometric, **options)
    return file.getvalue()


def decode_image(content):
    return read_image(io.BytesIO(content))


def save_pages(path, *images, **options):
    return save_image(path, images[0], save_all=True, append_images=images[1:], **options)


HIGH_DEPTH_ENCODERS = {
    "png": lambda samples, _: encode_png(
        60, 40, 16, 2, b"".join(b"\0" + row.tobytes() for row in samples.astype(">u2"))
    ),
    "png with alpha": lambda samples, _: imagecodecs.png_encode(np.dstack([samples, np.full_like(samples[..., 0], 9)])),
    "ppm": encode_ppm,
    "ppm of unknown depth": lambda samples, _: encode_ppm(samples, 65535),
    "plain ppm": lambda samples, _: b"P3 60 40 65535\n" + " ".join(map(str, samples.ravel())).encode(),
    "tiff": lambda samples, _: encode_tiff(samples, compression="lzw"),
    "planar tiff": lambda samples, _: encode_tiff(samples.transpose(2, 0, 1), planarconfig="separate"),
}


@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("suffix", ["png", "tiff"])
def test_high_depth_gray_file_equals_8_bit_image(tmp_path, bit_depth, suffix):
    path = save_image(tmp_path / f"gray.{suffix}", np.rint(GRAY / 255 * (2**bit_depth - 1)).astype(np.uint16))
    assert np.array_equal(read_image(path), np.stack([GRAY] * 3, 2))


@pytest.mark.parametrize("bit_depth", [12, 16])
@pytest.mark.parametrize("file_format", HIGH_DEPTH_ENCODERS)
def test_high_depth_color_file_equals_8_bit_image(bit_depth, file_format):
    max_value = 2**bit_depth - 1
    content = HIGH_DEPTH_ENCODERS[file_format](np.rint(COLOR / 255 * max_value).astype(np.uint16), max_value)
    assert np.array_equal(decode_image(content), COLOR)
    assert np.array_equal(read_image(Image.open(io.BytesIO(content))), COLOR)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_16_bit_color_file_is_oriented_like_8_bit_file(orientation):
    tags = [(ExifTags.Base.Orientation.value, "H", 1, orientation)]
    actual = decode_image(encode_tiff(COLOR.astype(np.uint16) * 257, extratags=tags))
    assert np.array_equal(actual, decode_image(encode_tiff(COLOR, extratags=tags)))


@given(st.sampled_from([8, 10, 12, 14]), st.integers(0, 900), st.integers(0, 65535))
def test_single_pixel_does_not_change_estimated_bit_depth(bit_depth, outlier_count, pixel_value):
    samples = np.random.default_rng(0).integers(2**bit_depth // 2, 2**bit_depth, 500 * 500).astype(np.uint16)
    samples[1 : 1 + outlier_count] = 2**bit_depth + 5
    expected = np.asarray(read_image(samples.reshape(500, 500)), int)
    samples[0] = pixel_value
    assert np.abs(np.asarray(read_image(samples.reshape(500, 500)), int) - expected)[1:].max() <= 1


def test_explicit_bit_depth_scales_dark_image_and_rejects_clipped_image():
    dark_samples = GRAY.astype(np.uint16) * 2
    image = read_image(dark_samples, IntensityRange.from_bit_depth(12))
    assert np.abs(np.asarray(image)[..., 0] - GRAY / 8).max() < 1
    with pytest.raises(ImageError, match="white is set to 1023"):
        read_image(dark_samples * 8, IntensityRange.from_bit_depth(10))


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [(11.8, 12.4, "f4"), (0.5, 0.51, "f4"), (-0.3, 0.3, "f4"), (20.5, 180.5, "f4"), (30_000, 30_510, "u2")],
)
def test_height_map_requires_range_and_keeps_contrast_with_it(tmp_path, low, high, dtype):
    path = save_image(tmp_path / "height.tiff", (low + GRAY / 255 * (high - low)).astype(dtype))
    with pytest.raises(ImageError, match="--range LOW HIGH"):
        read_image(path)
    assert np.abs(np.asarray(read_image(path, IntensityRange(black=low, white=high)), int)[..., 0] - GRAY).max() <= 1


@pytest.mark.parametrize("alpha", [0, 128, 255])
def test_constant_alpha_is_dropped(alpha):
    assert np.array_equal(read_image(np.dstack([COLOR, np.full_like(GRAY, alpha)])), COLOR)


def test_transparent_pixels_become_white():
    assert read_image(np.dstack([COLOR, create_mask((0, 0, 30, 40), 60, 40)])).getpixel((50, 5)) == (255, 255, 255)


@pytest.mark.parametrize("array", [COLOR / 255, COLOR.astype(np.float32), COLOR.astype(int), np.asfortranarray(COLOR)])
def test_array_of_any_numeric_dtype_or_memory_order_is_read(array):
    assert np.array_equal(read_image(array), COLOR)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff", "webp"])
@pytest.mark.parametrize(("orientation", "rotation_count"), [(3, 2), (6, 1), (8, 3)])
def test_exif_orientation_is_applied_once(tmp_path, suffix, orientation, rotation_count):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    path = save_image(tmp_path / f"rotated.{suffix}", np.rot90(COLOR, rotation_count), exif=exif)
    assert read_display_size(path) == (60, 40)
    assert np.abs(np.asarray(read_image(path), int) - COLOR).mean() < 3


@pytest.mark.parametrize("image_size", [16_000, 60_000])
def test_oversized_image_is_rejected_from_its_header(image_size):
    with pytest.raises(ImageError, match="250 megapixels"):
        decode_image(encode_png(image_size, image_size, 8, 0, b""))


@pytest.mark.parametrize(
    "array", [np.zeros((3, 40, 60)), np.full((9, 9), np.nan), -np.ones((9, 9)), GRAY[:2], np.zeros(5)]
)
def test_invalid_array_is_rejected(array):
    with pytest.raises(ImageError):
        read_image(array)


@pytest.mark.parametrize(
    "images",
    [
        (PAGE, PAGE),
        (PAGE, OTHER_PAGE.crop((0, 0, 238, 160))),
        (PAGE, OTHER_PAGE.reduce(4)),
        (OTHER_PAGE.reduce(4), PAGE),
        (PAGE, THUMBNAIL, OTHER_PAGE),
    ],
)
def test_second_page_that_is_not_a_thumbnail_is_rejected(tmp_path, images):
    path = save_pages(tmp_path / "stack.tiff", *images)
    with Image.open(path) as open_file:
        for source in (path, open_file):
            with pytest.raises(ImageError, match="several pages"):
                read_image(source)


@pytest.mark.parametrize("name", ["frames.gif", "frames.png", "frames.webp", "stereo.mpo"])
def test_file_with_multiple_frames_is_rejected(tmp_path, name):
    with pytest.raises(ImageError, match="several pages"):
        read_image(save_pages(tmp_path / name, PAGE, OTHER_PAGE))


@pytest.mark.parametrize("images", [(PAGE, THUMBNAIL), (THUMBNAIL, PAGE), (THUMBNAIL, PAGE, PAGE.reduce(2))])
def test_thumbnail_pages_are_skipped(tmp_path, images):
    path = save_pages(tmp_path / "page.tiff", *images)
    with Image.open(path) as open_file:
        assert np.array_equal(read_image(open_file), PAGE)
    assert np.array_equal(read_image(path), PAGE)
    assert read_display_size(path) == PAGE.size


def test_8_bit_thumbnail_of_16_bit_page_is_skipped(tmp_path):
    with tifffile.TiffWriter(tmp_path / "page.tiff") as writer:
        writer.write(np.asarray(THUMBNAIL))
        writer.write(np.asarray(PAGE, np.uint16) * 257)
    assert np.array_equal(read_image(tmp_path / "page.tiff"), PAGE)


def test_mpo_preview_is_skipped(tmp_path):
    assert read_image(save_pages(tmp_path / "phone.jpg", PAGE, THUMBNAIL, format="MPO")).size == PAGE.size


def test_file_with_only_a_preview_is_rejected():
    with pytest.raises(ImageError, match="preview"):
        decode_image(encode_tiff(np.asarray(THUMBNAIL), subfiletype=1))


@pytest.mark.parametrize("file_format", ["PNG", "JPEG", "TIFF", "WEBP", "BMP"])
def test_corrupt_files_raise_only_image_error(file_format):
    file, rng, rejected_count = io.BytesIO(), np.random.default_rng(0), 0
    Image.fromarray(COLOR).save(file, file_format)
    for _ in range(40):
        content = bytearray(file.getvalue()[: rng.integers(1, len(file.getvalue()) * 3 // 2)])
        content[rng.integers(min(len(content), 150))] = rng.integers(256)
        try:
            assert decode_image(content).mode == "RGB"
        except ImageError:
            rejected_count += 1
    assert rejected_count


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize(("dtype", "max_value"), [("<u2", 65535), (">u2", 65535), ("<f4", 1)])
def test_white_is_zero_tiff_equals_8_bit_image(dtype, max_value, compression):
    gray = create_surface(defect_box=(9, 9, 40, 40))[..., 1]
    samples = ((255.0 - gray) * max_value / 255).astype(dtype)
    image = decode_image(encode_tiff(samples, photometric="miniswhite", compression=compression))
    assert np.array_equal(image, read_image(gray))


@pytest.mark.parametrize("extra_sample", ["unspecified", "unassalpha", "assocalpha"])
def test_16_bit_tiff_with_fourth_channel_equals_8_bit_tiff(extra_sample):
    ramp = np.broadcast_to(np.linspace(128, 255, 96).astype(np.uint8), (96, 96))
    pixels = np.dstack([create_surface() // 2, ramp])
    expected = decode_image(encode_tiff(pixels, extrasamples=[extra_sample]))
    actual = decode_image(encode_tiff(257 * pixels.astype(np.uint16), extrasamples=[extra_sample]))
    assert np.abs(np.asarray(actual, int) - expected).max() <= 1
