"""Parse the heater logs of Klipper and Marlin, which are not tables."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from plants.errors import InputError
from qcontrol.readers.options import LogReadOptions
from qcontrol.readers.process_log.signals import Signal
from qcontrol.readers.process_log.times import Clock
from qcontrol.readers.roles import format_keyword
from qcontrol.readers.tables.cells import escape_controls
from qcontrol.readers.tables.column import Column, SourceInfo
from qcontrol.readers.tables.text_file import open_text

# The heater, its role, the line's time or None, and the value.
type _Reading = tuple[str, str, float | str | None, str]

_NUMBER = r"-?\d+(?:\.\d+)?"
_SIGNATURES = {
    "klipper": (rb"\Apwm: [\d.]+ [\d.]+\s", rb"Stats [\d.]+: .{0,5000}? temp=[-\d.]+ pwm="),
    "marlin": (rb"T\d?: ?[-\d.]+ ?/ ?[-\d.]+ .{0,500}?@:\d",),
}
_FULL_POWER = {"klipper": 1, "marlin": 127}  # Marlin reports half of its 8-bit PID output
_KLIPPER_SAMPLE = re.compile(rf"(pwm: )?({_NUMBER}) ({_NUMBER})\s*")
_KLIPPER_STATS = re.compile(rf"Stats ({_NUMBER}): ")
_KLIPPER_HEATER = re.compile(rf" (\S{{1,80}}): target=({_NUMBER}) temp=({_NUMBER}) pwm=({_NUMBER})")
_MARLIN_TEMPERATURE = re.compile(rf"\b(T\d?|B|C): ?({_NUMBER}) ?/ ?({_NUMBER})")
_MARLIN_POWER = re.compile(r" ([BC]?)@(\d?):(\d+)")
_HOST_TIMESTAMP = re.compile(r"\[?((?:\d{4}-\d\d-\d\d[ T])?\d\d?:\d\d:\d\d(?:[.,]\d+)?)")


def reject_firmware_log(raw: bytes, path: Path) -> None:
    """Raise an `InputError` that names `format` if `raw` is a firmware's log."""
    head = raw[: 2**22]  # klippy.log starts with the printer's configuration
    for name, patterns in _SIGNATURES.items():
        if any(re.search(pattern, head) for pattern in patterns):
            raise InputError(
                f"{escape_controls(path.name)} is a {name.title()} log, not a table. "
                f"Pass {format_keyword('format', name)}."
            )


def read_firmware_signals(
    raw: bytes, source: SourceInfo, options: LogReadOptions
) -> dict[str, Signal]:
    """Return the signals of the heater that `output` names, or of the only one that is driven."""
    if options.format not in _FULL_POWER:
        raise InputError(f"`format` must be klipper or marlin; got {options.format!r}.")
    for name in ("time", "input", "setpoint"):
        if (value := getattr(options, name)) is not None:
            raise InputError(
                f"With `format`, only `output` selects a heater; got `{name}={value!r}`."
            )
    stream = open_text(raw, source.name, options.encoding, [])
    stream.reconfigure(errors="replace")  # a serial capture may contain line noise
    parse_line = _parse_klipper_line if options.format == "klipper" else _parse_marlin_line
    heaters: dict[str, dict[str, list[tuple[int, float | str | None, float]]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for line_number, line in enumerate(stream, start=1):
        for heater, role, time, text in parse_line(line.lstrip("\ufeff")):
            heaters[escape_controls(heater)][role].append((line_number, time, float(text)))
    names = [name for name, roles in heaters.items() if roles["input"] and roles["output"]]
    if not names:
        raise InputError(
            f"{source.name} has no heater readings in {format_keyword('format', options.format)}."
        )
    if options.output is None:
        matches = [name for name in names if np.ptp([row[2] for row in heaters[name]["input"]])]
    else:
        matches = [name for name in names if name.casefold() == str(options.output).casefold()]
    if len(matches) != 1 and (len(names) > 1 or options.output is not None):
        choices = " or ".join(format_keyword("output", name) for name in matches or names)
        raise InputError(
            f"`output` must name a heater of {source.name}; got {options.output!r}. Pass {choices}."
        )
    heater = (matches or names)[0]
    series = heaters[heater]
    if not series["setpoint"]:  # the heat test records only changes, from a heater that is off
        series["input"].insert(0, (*series["output"][0][:2], 0.0))
    source.notes.append(
        f"Used the heater {heater!r}, whose input is {_FULL_POWER[options.format]} at full power."
    )
    signals = {}
    clocks: dict[tuple[int, ...], Clock] = {}  # signals on the same lines share one
    for role, rows in series.items():
        if rows:
            line_numbers, times, values = zip(*rows, strict=True)
            is_timed = any(time is not None for time in times)
            if not (is_timed or options.dt):
                raise InputError(
                    f"{source.name} has no timestamps. Pass the reporting interval in seconds, "
                    "such as `dt=1` for M155 S1."
                )
            if not is_timed:
                times = tuple(np.arange(len(rows)) * (options.dt or 1))
            lines = np.array(line_numbers)
            cells = np.array(
                times, float if options.format == "klipper" or not is_timed else object
            )
            clock = clocks.setdefault(
                line_numbers, Clock(Column("time", 1, "s", cells, source, lines))
            )
            name, unit = (f"{heater} power", "") if role == "input" else (heater, "°C")
            signals[role] = Signal(Column(name, 2, unit, np.array(values), source, lines), clock)
    return signals


def _parse_klipper_line(line: str) -> Iterator[_Reading]:
    """Parse a line of klippy.log, or of the heat test that ``WRITE_FILE=1`` saves."""
    if sample := _KLIPPER_SAMPLE.fullmatch(line):
        yield "heater", "input" if sample[1] else "output", float(sample[2]), sample[3]
    elif stats := _KLIPPER_STATS.match(line):
        for heater, *values in _KLIPPER_HEATER.findall(line):
            for role, value in zip(("setpoint", "output", "input"), values, strict=True):
                yield heater, role, float(stats[1]), value


def _parse_marlin_line(line: str) -> Iterator[_Reading]:
    """Parse a temperature report, such as ``T:22.1 /200.0 B:21.0 /0.0 @:127 B@:0``."""
    powers = {heater or f"T{tool}": power for heater, tool, power in _MARLIN_POWER.findall(line)}
    if "T0" in powers:
        powers.pop("T", None)  # it repeats the active hotend
    timestamp = _HOST_TIMESTAMP.match(line)
    for heater, *values in _MARLIN_TEMPERATURE.findall(line):
        if heater in powers:
            for role, value in zip(
                ("output", "setpoint", "input"), (*values, powers[heater]), strict=True
            ):
                yield heater, role, timestamp and timestamp[1], value
