"""Plot one run or several, finished or not, on an HTML page that needs no other file."""

from collections.abc import Sequence
from pathlib import Path

from dstrain.config.flags import Parser
from dstrain.core.errors import UserError
from dstrain.core.files import write_atomically
from dstrain.core.logs.messages import say
from dstrain.workflows.report.page import render
from dstrain.workflows.report.run_data import read_runs

_NAME = "report.html"


def parser() -> Parser:
    parser = Parser("report", __doc__)
    parser.add_argument(
        "runs", nargs="+", type=Path, metavar="RUN", help="An output folder, or a folder of them."
    )
    default = f"Default: {_NAME} in the folder given, or in this one if there are several."
    parser.add_argument("--output", type=Path, metavar="FILE", help=default)
    return parser


def run(arguments: Sequence[str]) -> int:
    args = parser().parse_intermixed_args(arguments)
    runs = read_runs(args.runs)
    output: Path = args.output or (args.runs[0] if len(args.runs) == 1 else Path())
    if output.is_dir():
        output /= _NAME
    elif not args.output:  # RUN names a file inside the run's folder.
        output = output.with_name(_NAME)
    if output.exists() and output.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"{output} exists, and is not an HTML page\nGive another --output.")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        # Run names come from paths, which need not be valid Unicode.
        write_atomically(output, render(runs).encode(errors="replace").decode())
    except OSError as error:
        raise UserError(
            f"cannot write {output}: {error.strerror}\nGive another --output."
        ) from None
    say(f"The report of {len(runs)} run(s) is in {output}.")
    return 0
