"""Install darkpy into .venv, then run `detect` (on a photo) or `test` (the test suite)."""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PYTHON = ROOT / ".venv" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
JOBS = {"detect": (".", ["darkpy", "detect"]), "test": (".[dev]", ["pytest"])}


def main() -> int:
    if len(sys.argv) < 2 or sys.argv[1] not in JOBS:
        sys.exit(f"usage: {sys.argv[0]} {'|'.join(JOBS)} [arguments]")
    if sys.version_info < (3, 14):  # noqa: UP036
        sys.exit("darkpy needs Python 3.14 or later")
    requirement, command = JOBS[sys.argv[1]]
    if not PYTHON.exists():
        venv.create(ROOT / ".venv", with_pip=True)
    print("Installing into .venv", file=sys.stderr)
    install = [PYTHON, "-m", "pip", "install", "--quiet", "--editable", requirement]
    run = [PYTHON, "-m", *command, *sys.argv[2:]]
    return subprocess.call(install, cwd=ROOT) or subprocess.call(
        run, cwd=ROOT if sys.argv[1] == "test" else None
    )


if __name__ == "__main__":
    sys.exit(main())
