"""Run the tests that depend on the platform on Arm, under QEMU, or on Windows, under Wine.

    apt-get install qemu-user-static libc6-arm64-cross wine wine64
    python3 scripts/emulate.py arm
    python3 scripts/emulate.py windows tests/test_formats.py  # other tests than the usual ones

It also needs micromamba, for a Python of each kind. Those, and their code caches, are kept between
runs, since compiling under QEMU takes many minutes. Emulation shows neither speed nor the effects
of Arm's memory order.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VERSION = (ROOT / ".python-version").read_text().strip()
TESTS = [
    "tests/test_platform.py",
    "tests/test_released.py",
    "tests/test_operations.py::test_winograd[baseline-6-False]",
    "tests/test_runtime.py::test_the_cache_is_shared_and_survives_damage",
    "tests/test_runtime.py::test_compiling_in_the_process_leaves_its_numba_settings",
    "tests/test_runtime.py::test_python_threads_share_a_model",
]
NOISE_TEST = "tests/test_fixed_point.py::test_each_scheme_has_the_noise_that_is_budgeted_for_it"
# These meet new kernels one by one. Starting Numba for each would take an hour under QEMU, so they
# run as in a frozen program, which compiles in its own process.
FROZEN_TESTS = [
    *(
        f"{NOISE_TEST}[{case}]"
        for case in ("int8-None", "int8-plain2", "int16-None", "int16-plain4")
    ),
    "tests/test_conformance.py",
    "tests/test_operations.py::test_a_network_large_enough_for_many_tasks[2]",
]
FROZEN_PYTEST = """
import os, sys, pytest
sys.frozen, os.environ["DARKPY_CHECK_BOUNDS"] = True, "1"
sys.exit(pytest.main())
"""
DESCRIBE = """
import json, sys
from darkpy.jit import target
print(json.dumps([sys.version, target.current()]))
"""
# For each core, its part number and its features, as Linux gives them in /proc/cpuinfo.
CORES = {
    "cortex-a72": ("0xd08", "fp asimd evtstrm crc32 cpuid"),
    "cortex-a76": (
        "0xd0b",
        "fp asimd evtstrm aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm lrcpc "
        "dcpop asimddp",
    ),
}


def require(*programs: str) -> None:
    if missing := [program for program in programs if not shutil.which(program)]:
        sys.exit(f"not installed: {', '.join(missing)}; the top of {__file__} says what is needed")


def install_python(home: Path, platform: str) -> None:
    if not (home / "conda-meta").exists():
        require("micromamba")
        command = ["micromamba", "create", "--yes", "--quiet", "--prefix", home]
        command += ["--platform", platform, "--channel", "conda-forge", f"python={VERSION}"]
        subprocess.run(command, check=True, env=os.environ | {"CONDA_OVERRIDE_GLIBC": "2.36"})


def install_libraries(folder: Path, platforms: list[str], *others: str) -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = [*project["dependencies"], "hypothesis", "pytest", *others]
    record = folder / "requirements.txt"
    if record.exists() and record.read_text().splitlines() == wanted:
        return
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--upgrade", "--no-compile"]
    command += ["--only-binary", ":all:", "--python-version", VERSION, "--target", str(folder)]
    subprocess.run([*command, *(f"--platform={name}" for name in platforms), *wanted], check=True)
    record.write_text("\n".join(wanted))


def system_root(root: Path, core: str) -> Path:
    """Where QEMU looks for files first. LLVM would otherwise read the host's /proc/cpuinfo."""
    part, features = CORES[core]
    (root / "proc").mkdir(parents=True, exist_ok=True)
    (root / "proc/cpuinfo").write_text(
        f"processor\t: 0\nFeatures\t: {features}\nCPU implementer\t: 0x41\nCPU part\t: {part}\n"
    )
    if not (root / "lib").exists():
        (root / "lib").symlink_to("/usr/aarch64-linux-gnu/lib")
    return root


def arm(folder: Path, core: str, host_compiler: bool) -> tuple[list[str], dict[str, str]]:
    """The command that starts Python, and what it needs in its environment."""
    require("qemu-aarch64-static")
    home = folder / "python"
    install_python(home, "linux-aarch64")
    platforms = [f"manylinux{glibc}_aarch64" for glibc in ("_2_28", "_2_27", "_2_26", "2014")]
    install_libraries(home / f"lib/python{VERSION}/site-packages", platforms)
    # Linux does not start foreign programs by itself, so `sys.executable` has to be this wrapper.
    wrapper, root = home / f"bin/python_{core[-3:]}", system_root(folder / core, core)
    start = (
        f'exec qemu-aarch64-static -L {shlex.quote(str(root))} -cpu {core} -0 "$0" '
        f'"$(dirname "$0")/python{VERSION}" "$@"\n'
    )
    wrapper.write_text("#!/bin/sh\n" + start)
    wrapper.chmod(0o755)
    if host_compiler:
        described = root / "python.json"
        described.write_bytes(subprocess.check_output([wrapper, "-c", DESCRIBE], cwd=ROOT))
        stand_in = [sys.executable, str(ROOT / "scripts/cross_compiler.py"), str(described)]
        wrapper.write_text(
            '#!/bin/sh\n[ "$3" = darkpy.jit.compiler_pool ] && '
            f'PYTHONPATH={shlex.quote(str(ROOT))} exec {shlex.join(stand_in)} "$4"\n{start}'
        )
    cache = folder / ("host-compiled" if host_compiler else "cache")
    return [str(wrapper)], {"PYTHONPATH": str(ROOT), "DARKPY_CACHE": str(cache)}


def windows(folder: Path) -> tuple[list[str], dict[str, str]]:
    """As `arm`."""
    require("wine")

    def as_seen(path: Path) -> str:
        return "Z:" + str(path).replace("/", "\\")

    home = folder / "python"
    install_python(home, "win-64")
    install_libraries(home / "Lib/site-packages", ["win_amd64"], "colorama")
    # Wine 8 lacks the calls behind these two. Python's own library does without them.
    (home / "DLLs/_wmi.pyd").unlink(missing_ok=True)
    without_copy = "import _winapi; vars(_winapi).pop('CopyFile2', None)\n"
    (home / "Lib/site-packages/wine.pth").write_text(without_copy)
    environment = {
        "DARKPY_CACHE": as_seen(folder / "cache"),
        "LC_ALL": "C.UTF-8",  # for Wine's own file names
        "PYTHONPATH": as_seen(ROOT),
        "WINEDEBUG": "-all",
        "WINEDLLOVERRIDES": "ucrtbase=n,b;winedbg.exe=d",
        "WINEPATH": as_seen(home / "Library/bin"),
        "WINEPREFIX": str(folder / "wine"),
    }
    if not (folder / "wine").exists():
        subprocess.run(["wine", "winecfg", "-v", "win10"], check=True, env=os.environ | environment)
    return ["wine", str(home / "python.exe")], environment


def run(command: list[str], environment: dict[str, str]) -> int:
    # Under Wine, Python cannot start if its output is a file or a socket, so it gets pipes.
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | environment, **pipes) as process:
        while printed := process.stdout.read1():
            sys.stdout.buffer.write(printed)
            sys.stdout.flush()
    return process.returncode


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("system", choices=["arm", "windows"])
    parser.add_argument("--folder", type=Path, default=ROOT / "build/emulation")
    parser.add_argument(
        "--core",
        choices=CORES,
        default="cortex-a76",
        help="a Raspberry Pi 5's; cortex-a72 is a Pi 4's",
    )
    parser.add_argument(
        "--host-compiler",
        action="store_true",
        help="for arm: have this Python, which needs darkpy's libraries, make the Arm code",
    )
    options, for_pytest = parser.parse_known_args()
    folder = options.folder.resolve() / options.system
    if options.system == "arm":
        python, environment = arm(folder, options.core, options.host_compiler)
    else:
        python, environment = windows(folder)
    runs = [["-m", "pytest", *TESTS], ["-c", FROZEN_PYTEST, *FROZEN_TESTS]]
    if any(word.startswith("tests") for word in for_pytest):
        runs = [["-m", "pytest"]]
    elif options.host_compiler:
        runs = [["-m", "pytest", *FROZEN_TESTS, *TESTS]]
    others = ["-p", "no:cacheprovider", "-k", "not torch", *for_pytest]
    statuses = [run([*python, *words, *others], environment) for words in runs]
    return 1 if any(statuses) else 0


if __name__ == "__main__":
    sys.exit(main())
