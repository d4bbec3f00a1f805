"""Install darkpy into .venv, for the Python that runs this, and then use it.

python3 scripts/bootstrap.py detect PHOTO
python3 scripts/bootstrap.py test [PYTEST'S ARGUMENTS]
python3 scripts/bootstrap.py install [EXTRAS]
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def venv_has_this_python() -> bool:
    same = f"import sys; sys.exit(sys.version_info[:2] != {sys.version_info[:2]})"
    try:
        return subprocess.run([PYTHON, "-c", same], capture_output=True).returncode == 0
    except OSError:  # there is none, or its Python has been removed
        return False


def install(*extras: str) -> None:
    if not venv_has_this_python():
        stale = (VENV / "pyvenv.cfg").exists()
        if stale:
            print("Replacing .venv, which was made for another Python", file=sys.stderr)
        venv.create(VENV, clear=stale, symlinks=os.name != "nt")
    if subprocess.run([PYTHON, "-c", "import pip"], capture_output=True).returncode:
        subprocess.run([PYTHON, "-m", "ensurepip"], check=True, stdout=subprocess.DEVNULL)
    print("Installing into .venv", file=sys.stderr)
    requirement = f".[{','.join(extras)}]" if extras else "."
    pip = [PYTHON, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*pip, "--editable", requirement], check=True, cwd=ROOT)


def main() -> None:
    if sys.version_info < (3, 14):  # noqa: UP036
        sys.exit("darkpy needs Python 3.14 or later")
    job, *arguments = sys.argv[1:] or [None]
    if job == "detect":
        install()
        subprocess.run([PYTHON, "-m", "darkpy", "detect", *arguments], check=True)
    elif job == "test":
        install("dev")
        subprocess.run([PYTHON, "-m", "pytest", *arguments], check=True, cwd=ROOT)
    elif job == "install":
        install(*arguments)
    else:
        sys.exit(__doc__)


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as failure:  # which has said what went wrong
        sys.exit(failure.returncode)
