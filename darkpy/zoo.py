"""Models by name: the bundled detector, published models to download, and folders."""

import functools
import logging
import os
from pathlib import Path
from typing import Any, NamedTuple

from darkpy.errors import DarkpyError, DownloadError
from darkpy.formats.addresses import is_address, public_name
from darkpy.formats.cfg import suggest
from darkpy.formats.files import PathLike, identify_impostor, reason
from darkpy.formats.project import find_project
from darkpy.jit.store import cache_root

BUNDLED_NAME = "voc"
BUNDLED_FOLDER = Path(__file__).with_name("bundled")
BACKBONE_LAYERS = 121  # of the bundled detector
TIMEOUT = 20  # seconds of silence from a server

log = logging.getLogger("darkpy")


class Download(NamedTuple):
    url: str
    checksum: str

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


_RAW = "https://raw.githubusercontent.com"
_CFGS = f"{_RAW}/AlexeyAB/darknet/59596d7880f6504768df41d6daa586f5cb2b932f/cfg"
_RELEASES = "https://github.com/AlexeyAB/darknet/releases/download"
_FASTEST = f"{_RAW}/dog-qiuqiu/Yolo-Fastest/96a2900d163196c396e73f3fdab04ca4dd9a2f70/ModelZoo"
_FASTEST += "/yolo-fastest-1.1_coco"
_COCO_NAMES = Download(
    f"{_CFGS}/coco.names", "sha256:634a1132eb33f8091d60f2c346ababe8b905ae08387037aed883953b7329af84"
)

PUBLISHED = {
    "yolo-fastest-1.1": (
        Download(
            f"{_FASTEST}/yolo-fastest-1.1.cfg",
            "sha256:f6df5775c1e862998cf69046eba9265be3ae84dfe8b2caab7529823f0795bf70",
        ),
        Download(
            f"{_FASTEST}/yolo-fastest-1.1.weights",
            "sha256:1c445c42bbd6df63edea2cc69f99667b5650d663ca11e34b116240740cd42890",
        ),
    ),
    "yolo-fastest-1.1-xl": (
        Download(
            f"{_FASTEST}/yolo-fastest-1.1-xl.cfg",
            "sha256:c458427acc4fbeabceff4528ef7b65b066c0308ce599460f8ba299eba63abad3",
        ),
        Download(
            f"{_FASTEST}/yolo-fastest-1.1-xl.weights",
            "sha256:fac5fb41786c1f38f04972a658443b189f48720d7d117f9a044100e98a35b0c5",
        ),
    ),
    "yolov4-tiny": (
        Download(
            f"{_CFGS}/yolov4-tiny.cfg",
            "sha256:f858e3724962eedf3ac44e3b6cb3f0c3d9ed067c306bb831f539c578b924c90e",
        ),
        Download(
            f"{_RELEASES}/yolov4/yolov4-tiny.weights",
            "sha1:451caaab22fb9831aa1a5ee9b5ba74a35ffa5dcb",
        ),
    ),
    "yolov4": (
        Download(
            f"{_CFGS}/yolov4.cfg",
            "sha256:a6d0f8e5c62cc8378384f75a8159b95fa2964d4162e33351b00ac82e0fc46a34",
        ),
        Download(
            f"{_RELEASES}/yolov4/yolov4.weights", "sha1:0143deb6c46fcc7f74dd35bf3c14edc3784e99ee"
        ),
    ),
    "yolov4x-mish": (
        Download(
            f"{_CFGS}/yolov4x-mish.cfg",
            "sha256:c26cdc3a9761c9876044665f07a9af1b98724b37ba318ec750195031dd81b802",
        ),
        Download(
            f"{_RELEASES}/darknet_yolo_v4_pre/yolov4x-mish.weights",
            "sha1:a6f2879af2241de2e9730d317a55db6afd0af00b",
        ),
    ),
}


def cache_folder(name: str) -> Path:
    return cache_root() / "models" / name


def is_pulled(name: str) -> bool:
    return all(
        (cache_folder(name) / file.name).is_file() for file in (*PUBLISHED[name], _COCO_NAMES)
    )


def is_model(text: PathLike) -> bool:
    """Whether this names a whole model, and not a cfg file."""
    return os.path.isdir(text) or (text in (BUNDLED_NAME, *PUBLISHED) and not os.path.exists(text))


def model_files(model: PathLike) -> tuple[Path, Path]:
    """The cfg and weights of a project, a folder, or a named model, downloaded if need be."""
    name, folder = str(model), Path(model)
    if not folder.is_dir():
        if name == BUNDLED_NAME:
            folder = BUNDLED_FOLDER
        elif name in PUBLISHED:
            folder = cache_folder(name) if is_pulled(name) else pull(name)
        else:
            hint = suggest(name, [BUNDLED_NAME, *PUBLISHED])
            raise DarkpyError(f"{name} is neither a folder nor a model's name; {hint}")
    if project := find_project(folder):
        return project.cfg, project.weights()
    found = []
    for suffix in ".cfg", ".weights":
        matches = [path for path in folder.iterdir() if path.suffix.lower() == suffix]
        if len(matches) != 1:
            raise DarkpyError(
                f"{folder} holds {len(matches)} {suffix} files, not one; name the files instead"
            )
        found += matches
    return found[0], found[1]


def pull(name: str, mirror: str | None = None) -> Path:
    """Download whichever of a published model's files are missing or damaged. Returns its folder.

    `mirror`, or else DARKPY_MIRROR, is the address of a folder that holds the same files.
    """
    if name not in PUBLISHED:
        raise DarkpyError(f"no published model is named {name!r}; {suggest(name, PUBLISHED)}")
    import pooch

    pooch.get_logger().setLevel("WARNING")
    folder, mirror = cache_folder(name), mirror or os.environ.get("DARKPY_MIRROR")
    for file in *PUBLISHED[name], _COCO_NAMES:
        url = f"{mirror.rstrip('/')}/{file.name}" if mirror else file.url
        place = public_name(url) if is_address(url) else "the mirror"
        shown = f"{file.name} from {place}" if mirror else url  # a mirror's may hold a secret
        try:
            download = functools.partial(_download, shown)
            pooch.retrieve(url, file.checksum, file.name, folder, downloader=download)
        except OSError as problem:  # which includes all of requests' errors
            raise DownloadError(
                f"{shown}: {_cause(problem)}\n"
                f"Set DARKPY_MIRROR to another source, or put the file in {folder}"
            ) from None
        except ValueError:
            raise DownloadError(
                f"{shown}: its checksum is wrong, so it was thrown away; try again or use a mirror"
            ) from None
    return folder


def _cause(problem: OSError) -> str:
    """In our own words, since requests' own quote the address."""
    import requests

    if isinstance(problem, requests.ConnectionError | requests.Timeout):
        return "no connection; is this machine offline?"
    if not isinstance(problem, requests.RequestException):
        return reason(problem)
    if problem.response is None:
        return f"cannot be fetched ({type(problem).__name__})"
    return f"{problem.response.status_code} {problem.response.reason}"


def _download(shown: str, url: str, path: str, _: Any) -> None:
    import requests
    from rich import progress
    from rich.console import Console

    log.warning("Downloading %s", shown)
    console = Console(stderr=True)
    columns = progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn()
    bar = progress.Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    )
    with requests.get(url, stream=True, timeout=TIMEOUT) as response, open(path, "wb") as file, bar:
        response.raise_for_status()
        task = bar.add_task("", total=int(response.headers.get("content-length", 0)) or None)
        for chunk in response.iter_content(1 << 16):
            if not file.tell() and identify_impostor(chunk):
                raise DownloadError(
                    f"{shown}: the server sent a web page or a Git LFS pointer in place of the "
                    "file; set DARKPY_MIRROR to another source"
                )
            bar.advance(task, file.write(chunk))
