"""Computes the geometry of the charts, so that the page draws them without JavaScript."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

Point = tuple[float, float]

_LEFT, _RIGHT, _TOP, _BOTTOM = 50, 16, 12, 26  # margins
_PIXELS_A_POINT = 3
_MOST_DOTS = 30
_LOGARITHMIC_FROM = 100  # the largest value over the smallest


class Curve(NamedTuple):
    run: int
    points: Sequence[Point]
    resumes: Sequence[float]


class Trace(NamedTuple):
    """Holds a curve in SVG coordinates."""

    run: int
    line: str
    band: str  # the extremes of the points that the line averages, so that no spike is lost
    dots: list[Point]
    resumes: list[tuple[float, float]]  # each resume's x coordinate and step
    readings: list[tuple[float, float, str, str]]  # for the tooltip: x, y, steps and value


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    start: float
    end: float
    is_logarithmic: bool = False

    def __call__(self, value: float) -> float:
        scale = math.log10 if self.is_logarithmic else float
        share = (scale(value) - scale(self.low)) / (scale(self.high) - scale(self.low))
        return round(self.start + share * (self.end - self.start), 1)

    def ticks(self, most: int, finest: float = 0) -> list[tuple[float, str]]:
        if self.is_logarithmic:
            powers = range(math.ceil(math.log10(self.low)), math.floor(math.log10(self.high)) + 1)
            values = [10.0**power for power in powers[:: math.ceil(len(powers) / most)]]
        else:
            gap = max(finest, _round_up((self.high - self.low) / most))
            first, last = math.ceil(self.low / gap - 1e-9), math.floor(self.high / gap + 1e-9)
            values = [count * gap for count in range(first, last + 1)]
        return [(self(value), short(value)) for value in values]


@dataclass(frozen=True)
class Chart:
    metric: str
    title: str
    note: str
    width: int
    height: int
    x: Axis
    y: Axis
    traces: list[Trace]


def draw(
    metric: str,
    title: str,
    note: str,
    curves: Sequence[Curve],
    last_step: int,
    size: tuple[int, int],
) -> Chart:
    width, height = size
    x = Axis(0, max(1, last_step), _LEFT, width - _RIGHT)
    y = _value_axis(metric, [value for curve in curves for _, value in curve.points], height)
    note = ", ".join(filter(None, [note, "log scale" if y.is_logarithmic else ""]))
    return Chart(metric, title, note, width, height, x, y, [_trace(one, x, y) for one in curves])


def short(value: float) -> str:
    """Format a number with at most four significant digits."""
    if not 1e-3 <= abs(value) < 1e15 and value:
        mantissa, exponent = f"{value:.2e}".split("e")
        return f"{float(mantissa):g}e{int(exponent)}"
    for size, suffix in ((1e12, "T"), (1e9, "G"), (1e6, "M")):
        if abs(value) >= size:
            return f"{value / size:.4g}{suffix}"
    return f"{value / 1e3:.4g}k" if abs(value) >= 9999.5 else f"{value:.4g}"


def _value_axis(metric: str, values: Sequence[float], height: int) -> Axis:
    low, high, pixels = min(values, default=0), max(values, default=1), (height - _BOTTOM, _TOP)
    if metric.endswith(("loss", "grad_norm")) and low > 1e-300 and high > low * _LOGARITHMIC_FROM:
        return Axis(low / 1.3, high * 1.3, *pixels, is_logarithmic=True)
    margin = max((high - low) * 0.06, abs(high) * 0.005) or 1
    is_amount = metric.endswith(("learning_rate", "_per_second", "_bytes", "utilisation"))
    floor = 0 if low >= 0 and (is_amount or low < margin) else low - margin
    return Axis(floor, high + max(margin, (high - floor) * 0.06), *pixels)


def _trace(curve: Curve, x: Axis, y: Axis) -> Trace:
    readings, tops, bottoms = [], [], []
    for group in _groups(curve.points, x):
        first, last, values = group[0][0], group[-1][0], [value for _, value in group]
        centre, mean = x((first + last) / 2), sum(value / len(values) for value in values)
        steps = f"{first:,.0f}" if first == last else f"{first:,.0f} to {last:,.0f}"
        readings.append((centre, y(mean), steps, short(mean)))
        tops.append((centre, y(max(values))))
        bottoms.append((centre, y(min(values))))
    middles = [reading[:2] for reading in readings]
    return Trace(
        run=curve.run,
        line=_path(middles),
        band=_path([*tops, *reversed(bottoms)]) if tops != bottoms else "",
        dots=middles if len(middles) <= _MOST_DOTS else [],
        resumes=[(x(step), step) for step in curve.resumes if step <= x.high],
        readings=readings,
    )


def _groups(points: Sequence[Point], x: Axis) -> Iterator[Sequence[Point]]:
    """Group neighbouring points that are too close to tell apart on screen."""
    span = x(points[-1][0]) - x(points[0][0]) if points else 0
    size = max(1, math.ceil(len(points) / (1 + span / _PIXELS_A_POINT)))
    return (points[start : start + size] for start in range(0, len(points), size))


def _path(points: Sequence[Point]) -> str:
    return " ".join(f"{x:g},{y:g}" for x, y in points)


def _round_up(gap: float) -> float:
    power = 10.0 ** math.floor(math.log10(gap))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= gap * (1 - 1e-9))
