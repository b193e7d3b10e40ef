"""Fixed gains in the form, units and direction of other products' PIDs."""

import math
from dataclasses import dataclass, replace

from plants.errors import InputError
from qcontrol.pid.controller import Controller
from qcontrol.pid.export.options import ExportOptions
from qcontrol.pid.export.rendering import TargetOutput, format_unit, render_template
from qcontrol.pid.gains import Gains
from qcontrol.readers.tables.units import get_seconds_per_unit, normalize_name

KLIPPER_DT = 0.3  # seconds between a thermistor's readings
_MAX_SMOOTH_TIME = 5.0  # seconds: Klipper's checks on a heater read the smoothed temperature
_FULL_PWM = 255
_PERCENT_UNITS = ("%", "pct", "percent")
_DEGREES_PER_CELSIUS = dict.fromkeys(("c", "oc", "degc", "celsius", "k", "kelvin", "deg", ""), 1.0)
_DEGREES_PER_CELSIUS |= dict.fromkeys(("f", "of", "degf", "fahrenheit"), 1.8)


@dataclass(frozen=True)
class _ProductPid:
    """A backward-Euler PID with times in seconds, and the equivalent controller."""

    kp: float
    ki: float
    kd: float
    dt: float
    filter_time: float
    controller: Controller
    notes: list[str]

    def scale_gains(self, product: str, scale: float) -> tuple[float, float, float, bool]:
        """Return the absolute gains times `scale`, and whether the gains are negative."""
        gains = self.kp, self.ki, self.kd
        if min(gains) < 0 < max(gains):
            raise InputError(
                f"{product} requires gains of one sign; got {self.kp:.4g}, "
                f"{self.ki:.4g} and {self.kd:.4g} (its Kp is kp - ki * dt). Tune with a shorter "
                '`dt`, or export with `to="c"`.'
            )
        return abs(self.kp) * scale, abs(self.ki) * scale, abs(self.kd) * scale, min(gains) < 0


def render_simple_pid(controller: Controller, options: ExportOptions) -> TargetOutput:
    """Return a module that builds a simple-pid controller."""
    pid = _convert_controller(controller, "simple-pid")
    limits = tuple(limit if math.isfinite(limit) else None for limit in controller.limits)
    settings: dict[str, object] = {
        "form": "parallel, per second, with signed gains",
        "direction": "the output rises with the measurement"
        if (pid.ki or pid.kp) < 0
        else "the output falls as the measurement rises",
        "Kp": pid.kp,
        "Ki": pid.ki,
        "Kd": pid.kd,
        "sample_seconds": pid.dt,
        "output_limits": limits,
    }
    return _render_product("simple_pid.py", pid, settings, options)


def render_arduino_pid(controller: Controller, options: ExportOptions) -> TargetOutput:
    """Return a header that configures Brett Beauregard's Arduino PID library."""
    pid = _convert_controller(controller, "Arduino PID")
    milliseconds = round(pid.dt * 1000)
    if not math.isclose(milliseconds, pid.dt * 1000, rel_tol=1e-3):
        suggested_dt = max(1, math.floor(pid.dt * 1000)) * controller.dt / pid.dt / 1000
        raise InputError(
            f"Arduino PID samples in whole milliseconds, but dt is {pid.dt * 1000:g} ms. "
            f'Tune with `dt={suggested_dt:.6g}`, or export with `to="c"`.'
        )
    scale, limits = 1.0, controller.limits
    if options.output_range:
        scale, limits = _rescale_output(controller, options, _FULL_PWM, pid.notes)
    kp, ki, kd, is_negative = pid.scale_gains("Arduino PID", scale)
    settings: dict[str, object] = {
        "form": "parallel, per second",
        "direction": "REVERSE" if is_negative else "DIRECT",
        "Kp": kp,
        "Ki": ki,
        "Kd": kd,
        "sample_milliseconds": milliseconds,
        "output_limits": limits,
    }
    unit = "PWM counts, 0 to 255" if options.output_range else None
    return _render_product("arduino_pid.h", pid, settings, options, unit)


def render_klipper(controller: Controller, options: ExportOptions) -> TargetOutput:
    """Return the lines for a heater's section of printer.cfg."""
    pid = _convert_controller(controller, "Klipper", has_filter=True)
    matching_dt = f"{KLIPPER_DT * controller.dt / pid.dt:g}"
    tuning_options = f"`dt={matching_dt}` `setpoint_weight=False`"
    if pid.dt < KLIPPER_DT * 0.999:
        raise InputError(
            f"Klipper samples every {KLIPPER_DT} s, too slowly for gains tuned for {pid.dt:g} s. "
            f"Tune with {tuning_options}."
        )
    smooth_time = pid.dt + pid.filter_time if pid.kd else None  # includes the sample period
    if smooth_time and smooth_time > _MAX_SMOOTH_TIME:
        raise InputError(
            f"These gains need a smooth_time of {smooth_time:.3g} s, which would also delay the "
            f"temperature that Klipper monitors for faults. Tune with {tuning_options} "
            f"`filter_time={2 * controller.dt / pid.dt:.3g}`."
        )
    if pid.dt > KLIPPER_DT * 1.001:
        pid.notes.append(
            f"Klipper samples every {KLIPPER_DT} s and these gains were tuned for {pid.dt:g} s, "
            f"so the loop will be close to the simulated one, not the same. For a match, tune "
            f"with --dt {matching_dt} --no-setpoint-weight."
        )
    unit = controller.units.measurement
    if normalize_name(unit) not in _DEGREES_PER_CELSIUS or unit == "%":
        raise InputError(
            f"Klipper controls a temperature, but the measurement is in {unit!r}. "
            "Tune from a log in degrees."
        )
    if not normalize_name(unit):
        pid.notes.append("The measurement has no recorded unit. Klipper reads it as degrees C.")
    scale, (low, high) = _rescale_output(controller, options, 1, pid.notes)
    kp, ki, kd, is_negative = pid.scale_gains(
        "Klipper", _FULL_PWM * scale * _DEGREES_PER_CELSIUS[normalize_name(unit)]
    )
    if is_negative:
        raise InputError(
            "Klipper's heater PID only heats, but this process's measurement falls as its input "
            "rises. Check the log's input column, or export with `to='c'`."
        )
    if low > 0:
        pid.notes.append(f"Klipper has no lower limit but 0; the tuning's was {low:.0%} power.")
    pid.notes.append(
        "Klipper applies each output one reading late. A log recorded through Klipper includes "
        f"that; add {KLIPPER_DT} s to the dead time of any other model before you tune."
    )
    settings: dict[str, object] = {
        "form": "parallel, per second, in 1/255 of full power per degree C",
        "direction": "heating",
        "pid_Kp": kp,
        "pid_Ki": ki,
        "pid_Kd": kd,
        "smooth_time": smooth_time,
        "max_power": high,
    }
    return _render_product("klipper.cfg", pid, settings, options)


def render_rockwell(controller: Controller, options: ExportOptions) -> TargetOutput:
    """Return a sheet of settings for the Logix 5000 PIDE and PID instructions."""
    pid = _convert_controller(controller, "Logix")
    if options.span is None:
        raise InputError(
            "`span` (PVEUMax - PVEUMin) is required: Rockwell's gains act on the error in percent "
            "of the measurement span."
        )
    scale, limits = _rescale_output(controller, options, 100, pid.notes)
    kp, ki, kd, is_negative = pid.scale_gains("Logix", scale * options.span / 100)
    pid.notes.append(
        "Logix has a different anti-windup, so a step that saturates the output will not "
        "follow the simulation exactly."
    )
    settings: dict[str, object] = {
        "form": "PIDE independent gains: % of output per % of span, IGain in 1/min, DGain in min",
        "direction": "E = PV - SP" if is_negative else "E = SP - PV",
        "PGain": kp,
        "IGain": ki * 60,
        "DGain": kd / 60,
        "span": options.span,
        "sample_seconds": pid.dt,
        "output_limits": limits,
    }
    return _render_product("rockwell.txt", pid, settings, options)


def _convert_controller(
    controller: Controller, product: str, *, has_filter: bool = False
) -> _ProductPid:
    seconds = get_seconds_per_unit(controller.units.time)
    if seconds is None:
        raise InputError(
            f"`time_unit` (such as s or min) is required for {product}: the controller's dt of "
            f"{controller.dt:g} has no unit."
        )
    gains, notes = _select_gains(controller, product, has_filter)
    if controller.table:
        notes.append(
            f"The learned table is not exported: {product} gets fixed gains. "
            "--to c and --to st keep it."
        )
    if controller.fault_output is not None:
        notes.append(
            f"The fault timeout and the fault output of {controller.fault_output:g} are not "
            f"exported. Configure the response to a sensor fault in {product} or around it."
        )
    return _ProductPid(
        gains.kp - gains.ki * controller.dt,  # qcontrol's kp includes this sample's integral
        gains.ki / seconds,
        gains.kd * seconds,
        controller.dt * seconds,
        gains.filter_time * seconds,
        controller.replace(gains=gains, table=None, plain_gains=None, tuned_for=None),
        notes,
    )


def _select_gains(
    controller: Controller, product: str, has_filter: bool
) -> tuple[Gains, list[str]]:
    """Choose between the controller's own gains and those tuned for a plain PID."""
    tuned_gains = controller.gains
    lacks_filter = bool(tuned_gains.kd and tuned_gains.filter_time) and not has_filter
    missing_features = ["derivative filter"] * lacks_filter + ["setpoint weight"] * (
        tuned_gains.setpoint_weight != 1
    )
    if has_filter and not missing_features:
        return tuned_gains, []
    explanation = f"{product} lacks the {' and '.join(missing_features)} that the tuning relied on"
    if plain_gains := controller.plain_gains:
        cause = explanation if missing_features else f"{product} has a simpler anti-windup"
        return plain_gains, [f"{cause}, so these gains were tuned separately, for a plain PID."]
    if lacks_filter:
        raise InputError(
            f"{explanation}, and the controller holds no gains for a plain PID. Tune with "
            '`filter_time=0` `setpoint_weight=False`, or export with `to="c"`.'
        )
    simplified_gains = replace(
        tuned_gains, setpoint_weight=1.0, filter_time=tuned_gains.filter_time * has_filter
    )
    return simplified_gains, [
        f"{explanation}, so expect more overshoot after a setpoint step."
    ] if missing_features else []


def _rescale_output(
    controller: Controller, options: ExportOptions, full_scale: float, notes: list[str]
) -> tuple[float, tuple[float, float]]:
    """Return the output's scale factor, and its limits on a scale of 0 to `full_scale`."""
    is_percent = controller.units.output.casefold() in _PERCENT_UNITS
    if not (options.output_range or is_percent):
        raise InputError(
            "`output_range=(LO, HI)`, the outputs that mean off and fully on, is required unless "
            f"the output is in percent; its unit is {controller.units.output!r}."
        )
    off, on = options.output_range or (0.0, 100.0)
    low, high = ((limit - off) / (on - off) * full_scale for limit in controller.limits)
    if low >= full_scale or high <= 0:
        raise InputError(
            f"The controller's limits, {controller.limits[0]:g} to {controller.limits[1]:g}, lie "
            f"outside the output range {off:g} to {on:g}. Check `output_range`."
        )
    if low < 0 or high > full_scale:
        notes.append(
            f"The tuning let the output go beyond {off:g} to {on:g}, which this target cannot, so "
            "large steps will be slower. Tune with those --limits."
        )
    return full_scale / (on - off), (max(low, 0.0), min(high, float(full_scale)))


def _render_product(
    name: str,
    pid: _ProductPid,
    settings: dict[str, object],
    options: ExportOptions,
    output_unit: str | None = None,
) -> TargetOutput:
    units = pid.controller.units
    text = render_template(
        name,
        options.prefix,
        notes=pid.notes,
        output_unit=output_unit or format_unit(units.output),
        measurement_unit=format_unit(units.measurement),
        **settings,
    )
    return TargetOutput(pid.controller, {f"{options.prefix}_{name}": text}, settings, pid.notes)
