"""The code cache, threads and processes."""

import multiprocessing
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT

import darkpy
from darkpy.backends.cpu.moves import BLEND
from darkpy.jit import store

SCRIPT = """
import sys, numpy as np
from darkpy.jit.cache import Kernel
x = np.ones((1, 1, 1, 16), np.float32)
Kernel("darkpy.backends.cpu.kernels.elementwise", "blend")(x, x, x, 2.0, 3.0)
print(x[0, 0, 0, 0], "numba" in sys.modules)
"""


def start(folder, script=SCRIPT, **environment):
    environment = os.environ | {"DARKPY_CACHE": str(folder / "cache")} | environment
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(
        [sys.executable, "-c", script], cwd=folder, env=environment, text=True, **pipes
    )


def outcome(process):
    """What it printed, and whether it compiled."""
    printed, notices = process.communicate()
    assert process.returncode == 0, notices
    return printed.strip(), "Compiling" in notices


def test_the_cache_is_shared_and_survives_damage(tmp_path):
    assert {outcome(process)[0] for process in [start(tmp_path) for _ in range(3)]} == {"5.0 False"}
    assert outcome(start(tmp_path)) == ("5.0 False", False)
    (entry,) = tmp_path.glob("cache/kernels/*/*")
    damaged = bytearray(entry.read_bytes())
    damaged[len(damaged) // 3] ^= 1
    entry.write_bytes(damaged)
    assert outcome(start(tmp_path)) == ("5.0 False", True)


def test_a_cache_that_cannot_be_written_says_so(tmp_path):
    (tmp_path / "cache").touch()
    printed, notices = start(tmp_path).communicate()
    assert printed.strip() == "5.0 False"
    assert f"every run will have to: {tmp_path / 'cache'} cannot be written" in notices
    assert "DARKPY_CACHE" in notices and "later runs" not in notices


def test_a_user_without_a_home_can_run(tmp_path):
    homeless = "import os; os.path.expanduser = lambda path: path\n"
    process = start(tmp_path, homeless + SCRIPT, DARKPY_CACHE="", XDG_CACHE_HOME="")
    printed, notices = process.communicate()
    assert printed.strip() == "5.0 False"
    assert sys.platform == "win32" or "no home folder" in notices  # Windows names one itself
    assert not list(tmp_path.iterdir())


def test_code_for_another_processor_is_never_run(tmp_path):
    another = """
from darkpy.jit import target
other = target.current()._replace(cpu="another")
target.current = lambda: other
from darkpy.jit import store
kernel = "darkpy.backends.cpu.kernels.elementwise", "blend", ()
store.write({kernel: store.ObjectCode([], b"not for this processor")}, other)
"""
    outcome(start(tmp_path, another))
    (foreign,) = tmp_path.glob("cache/kernels/*/*")
    assert outcome(start(tmp_path)) == ("5.0 False", True)
    (own,) = set(tmp_path.glob("cache/kernels/*/*")) - {foreign}
    shutil.copy(foreign, own)
    assert outcome(start(tmp_path)) == ("5.0 False", True)


def test_compiling_in_the_process_leaves_its_numba_settings(tmp_path):
    before = "import sys; sys.frozen = True\n"
    after = "from numba import config; print(config.OPT + 0, config.DISABLE_JIT)"
    process = start(tmp_path, before + SCRIPT + after, NUMBA_OPT="2", NUMBA_DISABLE_JIT="1")
    assert outcome(process) == ("5.0 True\n2 1", True)
    assert outcome(start(tmp_path)) == ("5.0 False", False)


@pytest.mark.parametrize("executable", ["None", "'missing/python'", "'./python_fails'"])
def test_an_executable_that_is_no_python_is_done_without(tmp_path, executable):
    failing = tmp_path / "python_fails"
    failing.write_text("#!/bin/sh\necho no such option >&2; exit 2\n")
    failing.chmod(0o755)
    script = f"import sys; sys.executable = {executable}\n" + SCRIPT
    printed, notices = start(tmp_path, script).communicate()
    assert printed.strip() == "5.0 True" and "no such option" not in notices


def test_a_compilers_failure_is_reported(tmp_path):
    process = start(tmp_path, SCRIPT.replace('"blend"', '"absent"'))
    assert "has no attribute 'absent'" in process.communicate()[1] and process.returncode


def test_an_edit_to_an_intrinsic_is_never_stale(tmp_path):
    shutil.copytree(
        ROOT / "darkpy", tmp_path / "darkpy", ignore=shutil.ignore_patterns("__pycache__")
    )
    assert outcome(start(tmp_path)) == ("5.0 False", True)
    simd = tmp_path / "darkpy/jit/simd.py"
    simd.write_text(simd.read_text().replace('("add", "fadd")', '("add", "fsub")'))
    assert outcome(start(tmp_path)) == ("-1.0 False", True)


@pytest.mark.parametrize(
    "folder", sorted(store.PACKAGE.glob("**/kernels")), ids=lambda folder: folder.parent.name
)
def test_kernels_depend_only_on_digested_source(tmp_path, folder):
    package = ".".join(folder.relative_to(store.PACKAGE.parent).parts)
    modules = [f"{package}.{file.stem}" for file in folder.glob("[!_]*.py")]
    script = f"""
import sys, darkpy.backends
for name in [name for name in sys.modules if name.startswith("darkpy.")]:
    if name != "darkpy.backends":  # what that package imports for itself shapes no kernel
        del sys.modules[name]
import darkpy.jit.compiler, {", ".join(modules)}
print(*(m.__file__ for name, m in sys.modules.items() if name.startswith("darkpy")), sep="\\n")
"""
    imported = map(Path, outcome(start(tmp_path, script))[0].splitlines())
    shaping = {file for file in imported if file.stem not in ("__init__", "errors")}
    assert shaping <= set(store.source_files(package))


def test_kernels_compile_for_aarch64(tmp_path):
    script = """
import llvmlite.binding as llvm
from darkpy.jit import target
arm = target.Target("aarch64-unknown-linux-gnu", "generic", "+neon", 4, 32, False)
target.current = lambda: arm
llvm.initialize_all_targets(); llvm.initialize_all_asmprinters()
from darkpy.jit import compiler
compiler.skip_numbas_own_code()
kernels = [
    ("matmul", "matmul", ("float32",)), ("runner", "runner", ()), ("layout", "transpose", ()),
    ("layout", "pad", ()), ("pooling", "max_pool", ()),
    ("winograd", "to_points", ("plain", 6, False, "input")),
    ("winograd", "from_points", ("down", 4, False, "output")),
    ("depthwise", "convolve", (3, 3, 1)), ("activation", "activate", ("mish",)),
]
home = "darkpy.backends.cpu.kernels."
images = [compiler.compile_kernel(home + m, n, v, arm)[1] for m, n, v in kernels]
print(*{image[18] for image in images})
"""
    assert outcome(start(tmp_path, script, NUMBA_OPT="0"))[0] == "183"  # ELF's number for AArch64


def test_checked_kernels_catch_an_overrun(checked):
    small, large = np.zeros((1, 1, 1, 16), np.float32), np.zeros((1, 1, 2, 16), np.float32)
    with pytest.raises(IndexError):
        BLEND(large, small, large, 1.0, 1.0)


@pytest.fixture(scope="module")
def model_and_inputs():
    model = darkpy.load(ROOT / "cfg/small-yolo.cfg", threads=3, size=(96, 64))
    inputs = np.random.default_rng(0).random((8, 1, 3, 64, 96), np.float32)
    return model, inputs, [model.forward(x)[0] for x in inputs]


def test_python_threads_share_a_model(model_and_inputs):
    model, inputs, expected = model_and_inputs
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(
            [y for (y,) in pool.map(model.forward, [*inputs] * 40)], expected * 40
        )


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_can_run(model_and_inputs):
    model, inputs, expected = model_and_inputs
    child = multiprocessing.get_context("fork").Process(
        target=lambda: np.testing.assert_array_equal(model.forward(inputs[0])[0], expected[0])
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("device", ["cpu", "openvx"])
def test_a_fork_while_another_thread_runs_a_recurrent_model(device):
    model = darkpy.load(ROOT / "cfg/small-lstm.cfg", device=device)
    x = np.random.default_rng(0).random((8, *model.network.graph.input.shape), np.float32)
    (expected,) = model.forward(x, time_steps=8)
    running, finished = threading.Event(), threading.Event()

    def keep_running():
        while not finished.is_set():
            running.set()
            model.forward(x, time_steps=8)

    def start_again():
        model.reset()
        np.testing.assert_array_equal(model.forward(x, time_steps=8)[0], expected)

    with ThreadPoolExecutor(1) as pool:
        busy = pool.submit(keep_running)
        try:
            for _ in range(5):
                running.clear()
                running.wait()
                child = multiprocessing.get_context("fork").Process(target=start_again, daemon=True)
                child.start()
                child.join(120)
                assert child.exitcode == 0
        finally:
            finished.set()
    busy.result()


@pytest.mark.parametrize("count", [0, 3, 7])
def test_any_batch_gives_each_images_result(model_and_inputs, count):
    model, inputs, expected = model_and_inputs
    wanted = np.concatenate(expected)[:count]
    np.testing.assert_allclose(
        model.forward(inputs[:count, 0])[0], wanted, atol=1e-4 * np.abs(expected).max()
    )
