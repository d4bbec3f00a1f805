"""The commands and code in docs/detecting.md, run as they are printed."""

import shlex
from pathlib import Path

from scenes import run
from test_manual import beside_the_photo, blocks  # noqa: F401  (a fixture)

PAGE = "docs/detecting.md"


def test_the_commands_for_images():
    for command in blocks(PAGE, "sh")[0].splitlines():
        run(*shlex.split(command)[1:])
    made = {path.name for path in Path().rglob("*")}
    assert {"result.png", "hidden.jpg", "objects.csv", "astronaut_1.jpg"} <= made


def test_the_python_example(capsys):
    exec(blocks(PAGE, "python")[0], {})
    assert "person" in capsys.readouterr().out


def test_the_four_cars_of_a_real_video_are_counted(shared):
    """Two drive up the picture and two down it."""
    Path("car-detection.mp4").write_bytes((shared / "data/car-detection.mp4").read_bytes())
    command, title, *shown = blocks(PAGE, "console")[0].splitlines()
    printed = run(*shlex.split(command)[2:]).stdout.splitlines()
    assert printed[0].split()[:3] == title.split()[:3] and printed[1:] == shown
    assert "2 up (2 car), 2 down (2 car)" in printed[2]
