"""An image as examples refer to it: its file or its bytes, and never its decoded pixels."""

import base64
import hashlib
import io
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from drivetrain.config import limits
from drivetrain.config.text import library_errors
from drivetrain.errors import InputError, RunError
from drivetrain.remote.path import DataPath, RemotePath

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")  # not EPS, for which Pillow runs Ghostscript
_KEYS = ("bytes", "path", "url", "image", "image_url")
_ORIENTATION, _SIDEWAYS = 0x0112, (5, 6, 7, 8)
_FETCH_SECONDS = 30
_THUMBNAIL = 160  # pixels

_on_read: ContextVar[Callable[[Path | None, str], None]] = ContextVar("on_read", default=lambda file, digest: None)


@dataclass(frozen=True)
class Image:
    """An image that is known to decode. Two are the same if their files are."""

    content: bytes | Path = field(compare=False, repr=False)
    digest: str
    size: tuple[int, int]  # its width and height, once it is upright

    def open(self) -> Any:
        """It as a PIL image: upright, in RGB, and with anything transparent on white."""
        try:
            content = self.content if isinstance(self.content, bytes) else _file_bytes(self.content)
        except InputError as error:
            raise RunError(f"{error}, though it was there when the run began") from None
        if _digest(content) != self.digest:
            raise RunError(f"the image {self.content!s} has changed since the run began")
        return _rgb(_opened(content))

    def thumbnail(self) -> str:
        """A small JPEG of it, in base64."""
        picture, file = self.open(), io.BytesIO()
        picture.thumbnail((_THUMBNAIL, _THUMBNAIL))
        picture.save(file, "JPEG", quality=80)
        return base64.b64encode(file.getvalue()).decode()

    def describe(self) -> str:
        return f"{f'{self.content.name}, ' if isinstance(self.content, Path) else ''}{self.size[0]}x{self.size[1]}"


@dataclass(frozen=True, eq=False)
class PlacedImage:
    """An image in a sequence or a batch, with the placeholder tokens that its features replace."""

    image: Image
    at: np.ndarray  # the placeholders' indices
    values: int  # in the tower's input, from which its cost follows
    grid: tuple[int, int] | None = None  # the placeholders' rows and columns, for a model with M-RoPE

    @property
    def span(self) -> range:
        """From its first placeholder to its last. Other tokens may lie between them, as the marks of tiles do."""
        return range(int(self.at[0]), int(self.at[-1]) + 1)


def read_image(value: Any, folder: DataPath, fetch_urls: bool) -> Image:
    """The image in a row's cell: a path from `folder`, a URL, bytes, or an object that holds one of those."""
    while isinstance(value, dict) and (key := next((key for key in _KEYS if value.get(key)), None)):
        value = value[key]
    source: bytes | Path
    from_web = False
    if isinstance(value, bytes):
        source, name = value, "the image in its bytes"
    elif not isinstance(value, str):
        raise InputError(f"an image must be a path, a data URL, bytes or a PIL image, not {value!r:.60}")
    elif (text := value.strip())[:5].lower() == "data:":
        source, name = _downloaded(text), "the image in its data URL"
    elif text.lower().startswith(("http://", "https://")):
        if not fetch_urls:
            raise InputError(f"the image {text:.100} is a web address; save it as a file, or set vision.fetch_urls")
        source, name, from_web = _downloaded(text), f"the image {text:.100}", True
    elif isinstance(folder, RemotePath):  # a remote row never names a local file
        source, name, from_web = _file_bytes(folder / text), f"the image {folder / text}", True
    else:
        with library_errors(f"the image {text:.100} is not a path"):
            source = (folder / Path(text.removeprefix("file://")).expanduser()).absolute()
        name = f"the image {source}"

    content = source if isinstance(source, bytes) else _file_bytes(source)
    with library_errors(f"{name} is broken"):
        picture = _opened(content, name)
        width, height = picture.size
        picture.draft("RGB", (1, 1))  # a JPEG is still read to its end, at a fraction of the work
        picture.load()
        _with_8_bits(picture, name)
        if picture.format == "TIFF":  # Pillow turns this kind as it loads
            width, height = picture.size
        elif picture.getexif().get(_ORIENTATION) in _SIDEWAYS:
            width, height = height, width
    image = Image(source, _digest(content), (width, height))
    if from_web or isinstance(source, Path):
        _on_read.get()(source if isinstance(source, Path) else None, image.digest)
    return image


@contextmanager
def noting_reads(note: Callable[[Path | None, str], None]) -> Iterator[None]:
    """Within this, `note` gets the file and digest of each image that is outside its row. A download has no file."""
    previous = _on_read.set(note)
    try:
        yield
    finally:
        _on_read.reset(previous)


def file_digest(path: Path) -> str:
    """The `Image.digest` of a file as it is now."""
    return _digest(_file_bytes(path))


def png_bytes(picture: Any) -> bytes:
    """A PIL image as the bytes of a lossless file, which is what a row from Python holds in its place."""
    file = io.BytesIO()
    with library_errors("its PIL image is broken"):
        _rgb(picture).save(file, "PNG", compress_level=1, exif=b"")
    return file.getvalue()


def _opened(content: bytes, name: str = "the image") -> Any:
    """A PIL image whose header has been read, and is within the limits."""
    import PIL.Image

    too_large = InputError(f"{name} has more than {limits.MAX_PIXELS:,} pixels, which is the limit")
    try:
        picture = PIL.Image.open(io.BytesIO(content), formats=_FORMATS)
    except PIL.UnidentifiedImageError:
        raise InputError(f"{name} is broken, or in none of the formats {', '.join(_FORMATS)}") from None
    except PIL.Image.DecompressionBombError:
        raise too_large from None
    if picture.width * picture.height > limits.MAX_PIXELS:
        raise too_large
    return picture


def _rgb(picture: Any) -> Any:
    import PIL.Image
    import PIL.ImageOps

    picture = _with_8_bits(PIL.ImageOps.exif_transpose(picture))
    if picture.has_transparency_data:
        picture = PIL.Image.alpha_composite(PIL.Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


def _with_8_bits(picture: Any, name: str = "the image") -> Any:
    """A picture whose grey has at most 8 bits. `convert` would clip deeper values to white."""
    import PIL.Image

    if not picture.mode.startswith(("I", "F")):
        return picture
    values = np.asarray(picture)
    low, high = values.min(), values.max()
    if picture.mode == "F" or low < 0 or 2**8 <= high < 2**12 or high >= 2**16:
        raise InputError(f"{name} has values from {low:g} to {high:g}, and white is unknown; save it with 8 bits")
    return PIL.Image.fromarray((values >> 8 if high >= 2**8 else values).astype(np.uint8))


def _file_bytes(path: DataPath) -> bytes:
    with library_errors(f"cannot read the image {path!s:.300}"):
        if not path.is_file():
            raise InputError(f"the image {path!s:.300} does not exist; a path counts from the data file's folder")
        with path.open("rb") as file:
            return _limited(file, f"the image {path}")


def _downloaded(url: str) -> bytes:
    """The content of a web address or of a data URL."""
    with library_errors(f"cannot read the image {url:.60}"), urllib.request.urlopen(url, None, _FETCH_SECONDS) as file:
        return _limited(file, f"the image {url:.60}")


def _limited(file: Any, name: str) -> bytes:
    content = io.BytesIO()
    while block := file.read(2**20):
        if content.tell() + len(block) > limits.MAX_IMAGE:
            raise InputError(f"{name} has more than {limits.MAX_IMAGE:,} bytes, which is the limit")
        content.write(block)
    return content.getvalue()


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]
