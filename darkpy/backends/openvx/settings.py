"""What follows `openvx:` in a device's name, and the file that gives each layer a position."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from darkpy import limits
from darkpy.backends.openvx.arithmetic import (
    HIGHEST_POSITION,
    LOWEST_POSITION,
    OVERFLOWS,
    ROUNDINGS,
)
from darkpy.errors import DarkpyError
from darkpy.formats.files import read_lines, replacing

BITS = {"auto": 16, "int16": 16, "int8": 8}
POSITIONS_FORMAT = 1
POSITION_RANGE = range(LOWEST_POSITION, HIGHEST_POSITION + 1)
CHOICES: dict[str, range | tuple[str, ...]] = {
    "position": POSITION_RANGE,
    "weights": POSITION_RANGE,
    "biases": POSITION_RANGE,
    "accumulator": range(16, 49),
    "rounding": tuple(ROUNDINGS),
    "overflow": OVERFLOWS,
}


class Positions(NamedTuple):
    """The position of the input, and of all that each layer computes, by the layer's number."""

    bits: int
    input: int
    layers: dict[int, int]

    def write(self, path: Path) -> None:
        text = json.dumps({"format": POSITIONS_FORMAT, **self._asdict()}, indent=1)
        with replacing(path) as file:
            file.write(text.encode() + b"\n")

    @classmethod
    def read(cls, path: Path) -> Positions:
        try:
            fields = json.loads("\n".join(read_lines(path, limits.CFG_BYTES, DarkpyError)))
        except (ValueError, RecursionError) as problem:
            raise DarkpyError(f"{path}: not JSON: {problem}") from None
        match fields:
            case {"format": 1, "bits": int(bits), "input": first, "layers": dict(layers)} if all(
                re.fullmatch("[0-9]{1,9}", number) for number in layers
            ):
                pass
            case _:
                raise DarkpyError(f"{path}: not a file of positions; `darkpy positions` writes one")
        for name, position in [("input", first), *layers.items()]:
            if type(position) is not int or position not in POSITION_RANGE:
                raise DarkpyError(f'{path}: "{name}" is {_listed(POSITION_RANGE)}, not {position}')
        return cls(bits, first, {int(number): position for number, position in layers.items()})


class Settings(NamedTuple):
    bits: int
    position: int  # of every map, unless there are `positions`
    accumulator: int  # its bits
    positions: Positions | None = None
    weights: int | None = None  # their position; None fits one to each array
    biases: int | None = None  # their position; None gives them the accumulator's format
    rounding: str = "nearest"
    overflow: str = "saturate"


def value_bits(precision: str) -> int:
    if precision not in BITS:
        raise DarkpyError(f"OpenVX's fixed point has precision int16 or int8, not {precision}")
    return BITS[precision]


def read_settings(device: str, precision: str) -> Settings:
    """`device` is `openvx`, or such as `openvx:position=8,rounding=zero`."""
    given: dict[str, Any] = {}
    listed = device.partition(":")[2]
    for setting in re.split(r",\s*(?=\w+=)", listed) if listed else ():  # a path may hold commas
        key, _, text = setting.partition("=")
        if key in given:
            raise DarkpyError(f"device {device}: {key} is given twice")
        given[key] = _value(device, key, text)
    bits = value_bits(precision)
    if positions := given.get("positions"):
        if "position" in given:
            raise DarkpyError(f"device {device}: give position or positions, not both")
        bits = positions.bits if precision == "auto" and positions.bits == 8 else bits
        if bits != positions.bits:
            raise DarkpyError(
                f"device {device}: those positions are for {positions.bits} bits, not {bits}"
            )
    defaults = Settings(bits, position=bits // 2, accumulator=48 if bits == 16 else 32)
    return defaults._replace(**given)


def _value(device: str, key: str, text: str) -> Positions | int | str:
    if key == "positions":
        return Positions.read(Path(text))
    if key not in CHOICES:
        known = ", ".join([*CHOICES, "positions"])
        raise DarkpyError(f"device {device}: {key!r} is no setting; there are {known}")
    for choice in CHOICES[key]:
        if text == str(choice):
            return choice
    raise DarkpyError(f"device {device}: {key} is {_listed(CHOICES[key])}, not {text!r}")


def _listed(choices: range | tuple[str, ...]) -> str:
    if isinstance(choices, range):
        return f"a whole number from {choices[0]} to {choices[-1]}"
    return " or ".join(choices)
