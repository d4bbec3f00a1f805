"""What a user does first, through whatever differs between systems: paths, consoles, signals."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys

import llvmlite.binding as llvm
import numpy as np
import pytest
from helpers import DARKPY, ROOT, run_cli

import darkpy
from darkpy.jit import cache, machine, store, target

ASTRONAUT = [63, 6, 375, 526]
# Windows sends Ctrl-C to a console, not to a process. So another process joins it and presses.
PRESS_CTRL_C = """
import ctypes, sys
system = ctypes.windll.kernel32
system.FreeConsole()
assert system.AttachConsole(int(sys.argv[1])) and system.SetConsoleCtrlHandler(None, True)
assert system.GenerateConsoleCtrlEvent(0, 0)
"""


@pytest.fixture
def folder(tmp_path):
    """With a space, brackets and letters that no legacy code page has together."""
    path = tmp_path / "my files [é 猫]"
    path.mkdir()
    return path


@pytest.fixture
def project(folder):
    """Its lists name the images as on Windows, relative to the .data file."""
    shutil.copytree(ROOT / "tests/data/released/fe3d7d4/pets", folder, dirs_exist_ok=True)
    for file in folder.glob("pets_runs/*"):
        file.unlink()
    for listing in folder.glob("pets_*.txt"):
        listing.write_text(listing.read_text().replace("/", "\\"), newline="\r\n")
    return folder / "pets.cfg", folder / "pets.data"


def succeed(*arguments, **options):
    result = run_cli(*arguments, errors="replace", **options)
    assert result.returncode == 0, result.stderr
    return result


def logged(folder):
    return np.genfromtxt(folder / "pets_runs/pets_log.csv", delimiter=",", names=True)


def test_the_astronaut_is_found_and_drawn(folder):
    shutil.copy(ROOT / "data/astronaut.jpg", folder / "космонавт.JPG")
    assert f"person  99%  {ASTRONAUT}" in succeed("detect", "*.JPG", cwd=folder).stdout
    assert (folder / "predictions/космонавт_boxes.jpg").is_file()
    (record,) = json.loads(succeed("detect", folder, "--json", cwd=folder).stdout)
    assert "космонавт" in str(record) and "person" in str(record)


def test_a_short_training_learns_and_resumes(project, folder):
    succeed("train", *project, "--max-batches", 100, cwd=folder.parent)
    succeed("train", *project, "--max-batches", 200, "--resume", cwd=folder.parent)
    log = logged(folder)
    assert log["iteration"].tolist() == list(range(1, 201))
    assert log["loss"][-10:].mean() < log["loss"][:10].mean() / 2
    darkpy.load(project[0], folder / "pets_runs/pets_final.weights")


def test_ctrl_c_saves_a_checkpoint_that_resumes(project, folder):
    windows = sys.platform == "win32"
    with subprocess.Popen(
        [*DARKPY, "train", *project, "--max-batches", "20000"],
        cwd=folder,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        creationflags=subprocess.CREATE_NO_WINDOW if windows else 0,  # a console of its own
        preexec_fn=None if windows else lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert any(re.match(r"iteration \d+", line) for line in process.stdout)
        if windows:
            subprocess.run([sys.executable, "-c", PRESS_CTRL_C, str(process.pid)], check=True)
        else:
            process.send_signal(signal.SIGINT)
        printed = process.stdout.read()
    assert process.returncode == 130, printed
    reached = int(re.search(r"Stopped at iteration (\d+)", printed)[1])
    succeed("train", *project, "--resume", "--max-batches", reached + 2, cwd=folder)
    assert logged(folder)["iteration"].tolist() == list(range(1, reached + 3))


def test_an_interpreter_that_prints_at_start_up(folder):
    (folder / "sitecustomize.py").write_text("import os; os.write(1, b'Welcome\\n')")
    path = os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"PYTHONPATH": path, "DARKPY_CACHE": str(folder / "cache")}
    script = """
import sys, numpy as np
from darkpy.jit.cache import Kernel
x = np.ones((1, 1, 1, 16), np.float32)
Kernel("darkpy.backends.cpu.kernels.elementwise", "blend")(x, x, x, 2.0, 3.0)
print(x[0, 0, 0, 0], "numba" in sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert printed.split() == ["Welcome", "5.0", "False"]


def test_code_with_a_large_stack_frame_links_and_runs():
    """On Windows it calls `__chkstk`, as Winograd's transforms do with AVX-512."""
    module = llvm.parse_assembly("""
        define i32 @entry(ptr %words) {
          %frame = alloca [65536 x i32]
          store volatile i32 7, ptr %frame
          %stored = load volatile i32, ptr %frame
          ret i32 %stored
        }""")
    kernel, host = cache.Kernel("tests", "large_frame"), target.current()
    cache._jit()
    image = llvm.Target.from_triple(host.triple).create_target_machine(jit=True).emit_object(module)
    assert (b"chkstk" in image) == (sys.platform == "win32")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(store, "read", lambda *_: store.ObjectCode([], image))
        assert kernel.code().function(None) == 7


@pytest.mark.skipif(sys.platform == "linux", reason="a Linux need not say")
def test_the_system_reports_its_level_2_cache():
    assert 128 << 10 <= machine.level2_bytes() <= 64 << 20
