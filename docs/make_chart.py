"""Prints docs/speed.svg from the first table of performance.md. Run `make docs/speed.svg`."""

import re
from html import escape
from pathlib import Path

_ROW = re.compile(r"^\| \[(.+?)\]\(.+?\) \| (.+?) \| \*\*([\d.]+) .\*\* \| ([\d.]+) . \|$", re.M)
_TOP, _PITCH, _LEFT, _TRL_WIDTH = 62, 28, 230, 110


def chart() -> str:
    rows = _ROW.findall(Path(__file__).with_name("performance.md").read_text())
    bottom, trl = _TOP + _PITCH * len(rows), _LEFT + _TRL_WIDTH
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="760" height="{bottom + 14}" '
        'font-family="sans-serif" font-size="14" fill="#1f2328">',
        '<rect width="100%" height="100%" rx="6" fill="#fff"/>',
        '<text x="16" y="26" font-weight="bold">Speed beside TRL, on two CPU cores</text>',
        f'<text x="{trl}" y="{_TOP - 12}" text-anchor="middle">TRL</text>',
    ]
    for index, (task, setting, speed, memory) in enumerate(rows):
        top, width = _TOP + _PITCH * index, round(float(speed) * _TRL_WIDTH)
        parts += [
            f'<text x="16" y="{top + 15}">{escape(task)}: {escape(setting)}</text>',
            f'<rect x="{_LEFT}" y="{top}" width="{width}" height="20" fill="#4c8fd6"/>',
            f'<text x="{_LEFT + width + 8}" y="{top + 15}">{speed} \u00d7 '
            f'<tspan fill="#59636e">in {memory} \u00d7 the memory</tspan></text>',
        ]
    parts.append(f'<path d="M{trl} {_TOP - 6}V{bottom}" stroke="#1f2328" stroke-dasharray="4"/>')
    return "\n".join([*parts, "</svg>"])


if __name__ == "__main__":
    print(chart())
