"""The sizes past which input is refused. docs/formats.md lists them for users."""

from darkpy import cgroups
from darkpy.errors import LimitError

CFG_BYTES = 1 << 20
LABEL_BYTES = 16 << 20
LIST_BYTES = 512 << 20
JSON_BYTES = 1 << 30  # of a data set's labels
LAYERS = 4096
WINDOW_SIDE = 255  # of a kernel or pooling window; also bounds stride, padding and dilation
RESIZED_SIDE = 1 << 15  # of a [resize] layer's output
MIXED_CHANNELS = 1 << 13  # under a [normalization] across channels
TABLE_ENTRIES = 1 << 23  # that the layers of one network list for their windows or groups
TIME_STEPS = 4096
NETWORK_BYTES = 16 << 30  # the parameters, and every layer's output for one image
ONNX_BYTES = 2000 << 20  # of weights; a protobuf message holds 2 GiB
IMAGE_PIXELS = 80_000_000
PIPED_IMAGE_BYTES = 1 << 30
TRACKED_BOXES = 5000  # in one frame; each is compared with every remembered object
BATCH = 1 << 16
THREADS = 256


def describe_bytes(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} {unit}" if unit == "bytes" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:,.1f} TiB"


def available_memory() -> int:
    """What the machine has free, or what this process's container or service has left."""
    import psutil  # slow to import, and small networks never need it

    free, left = psutil.virtual_memory().available, cgroups.memory_left()
    return free if left is None else min(free, left)


def require_memory(needed: int, remedy: str) -> None:
    """Refuse an allocation that this machine cannot hold, before the system kills the process."""
    if needed < 64 << 20:  # less than Python and NumPy have taken already
        return
    available = available_memory()
    if needed > available:
        raise LimitError(
            f"this needs {describe_bytes(needed)} of memory and {describe_bytes(available)} "
            f"is available; {remedy}"
        )
