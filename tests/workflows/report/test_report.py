import json
import re
import subprocess
import sys
from html import unescape

import pytest

from dstrain.cli import main
from dstrain.workflows.report.charts import Curve, draw, short
from tests.rig.runs import DDP1, DDP2, metrics, stop_after

HOSTILE = "</script></title><img src=x onerror=\"document.title='ran'\"> & {{ 7*7 }}"
# Added to a copy of the page: it acts as a reader would, and writes down what the browser shows.
READER = """<script>
const all = (selector) => [...document.querySelectorAll(selector)];
const chart = document.querySelector('[data-metric="loss"] svg');
const box = chart.getBoundingClientRect();
const drawn = () => all('[data-metric="loss"] polyline').map((line) => line.getBBox().width > 0);
const point = () => {
  chart.dispatchEvent(new PointerEvent("pointermove", {clientX: box.right, clientY: box.top}));
  return all("#reading div").map((row) => row.textContent);
};
const seen = {
  title: document.title, images: document.images.length, drawn: drawn(), readings: point(),
  fetched: performance.getEntriesByType("resource").length,
  names: all("#runs .name").map((name) => name.innerText),
  charts: all("figure").map((figure) => figure.dataset.metric),
  resumes: all('[data-metric="loss"] .resume').map((mark) => mark.textContent),
  options: Object.fromEntries(all("#options tr").map(({cells: [name, ...values]}) =>
    [name.innerText, values.map((value) => value.innerText)])),
};
all("#runs input")[0].click();
document.body.textContent = JSON.stringify({...seen, readingsOfOne: point()});
</script>"""


def in_chromium(page, folder):
    copy = folder / "read.html"
    copy.write_text(page.read_text().replace("</body>", READER + "</body>"))
    isolated = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    command = ["chromium", "--headless", "--no-sandbox", f"--user-data-dir={folder}/profile"]
    shown = subprocess.run(
        [*command, *isolated, "--dump-dom", copy.as_uri()],
        capture_output=True,
        text=True,
        timeout=120,
    )
    return json.loads(unescape(re.search(r"<body>(.*)</body>", shown.stdout, re.DOTALL)[1]))


@pytest.mark.chromium
def test_two_runs_in_a_browser(train, job, tmp_path):
    resumed, live = tmp_path / "runs/a", tmp_path / "runs/b"
    options = job | {"eval_dataset": job["dataset"], "eval_steps": 2}
    train(DDP1, options, stop_after(2), output_dir=resumed)
    train(DDP2, options, output_dir=resumed, run_name=HOSTILE)
    train(DDP2, options, stop_after(3), output_dir=live, learning_rate=0.01)
    last = [metrics(folder)[-1]["loss"] for folder in (resumed, live)]
    with (live / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "lo')

    assert main(["report", str(tmp_path / "runs")]) == 0
    seen = in_chromium(tmp_path / "runs/report.html", tmp_path)
    assert (seen["title"], seen["images"], seen["fetched"]) == ("2 runs · dstrain", 0, 0)
    assert seen["names"] == [HOSTILE, "b"]
    assert seen["charts"][:6] == [
        *("loss", "eval_loss", "learning_rate", "grad_norm"),
        *("tokens_per_second", "peak_memory_bytes"),
    ]
    assert seen["drawn"] == [True, True]
    assert seen["resumes"] == ["Resumed at step 2"]
    assert seen["options"] == {"Option": [HOSTILE, "b"], "learning_rate": ["0.001", "0.01"]}
    readings = [f"{last[0]:.4g}{HOSTILE} at step 5", f"{last[1]:.4g}b at step 3"]
    assert (seen["readings"], seen["readingsOfOne"]) == (readings, readings[1:])


def write_run(folder, lines, encoding="utf-8", **options):
    folder.mkdir(parents=True)
    (folder / "run.json").write_text(json.dumps({"total_steps": 9, "options": options}))
    text = "".join(f"{json.dumps(line)}\r\n\r\n" for line in lines)
    (folder / "metrics.jsonl").write_bytes(text.encode(encoding))
    return folder


def page_of(*folders):
    output = folders[0].parent / "page.html"
    assert main(["report", *map(str, folders), "--output", str(output)]) == 0
    return output.read_text()


def test_it_needs_no_torch(tmp_path):
    folder = write_run(tmp_path / "run", [{"step": 1, "loss": 2}])
    command = [sys.executable, "-X", "importtime", "-m", "dstrain", "report", folder]
    ended = subprocess.run(command, capture_output=True, text=True, check=True)
    assert not re.search(r"\| +torch$", ended.stderr, re.MULTILINE)
    assert "1 of 9" in (folder / "report.html").read_text()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_gives_the_same_charts(tmp_path, encoding):
    lines = [{"step": 1, "loss": 2}, {"step": 2, "loss": 1}]
    pages = [page_of(write_run(tmp_path / one, lines, one)) for one in ("utf-8", encoding)]
    clean, saved = (re.findall("<polyline.*", page) for page in pages)
    assert clean == saved != []


@pytest.mark.parametrize(
    "values",
    [[], [None, None], [0, 0], [5], [1, float("nan"), 1e308, 2], [-1e300, 1e300], [1e-320, 2e-320]],
    ids=str,
)
def test_any_values_can_be_drawn(tmp_path, values):
    lines = [{"step": step, "loss": value} for step, value in enumerate(values, 1)]
    page = page_of(write_run(tmp_path / "run", [*lines, [], {"step": "x"}]))
    assert ("No step has been logged yet" in page) == (not values)
    assert ("2 not finite" in page) == (None in values or len(values) == 4)
    assert not re.search(r"\b(nan|inf)\b", page)


def test_names_metrics_options_and_samples_stay_text_and_hold_no_secret(tmp_path):
    lines = [{"step": 1, HOSTILE: 1}]
    folder = write_run(tmp_path / "run", lines, run_name=HOSTILE, dataset="s3://me:hunter2@a/<img")
    samples = [{"step": 1, "prompt": HOSTILE}, {"step": 1, "reference": "<img answer"}]
    (folder / "samples.jsonl").write_text("\n".join(map(json.dumps, samples)))
    page = page_of(folder)
    assert "<img" not in page
    assert "s3://***@a/&lt;img" in page
    assert "&lt;img answer" in page


def test_runs_of_one_name_are_told_apart(tmp_path):
    folders = [write_run(tmp_path / parent / "out", []) for parent in "ab"]
    names = re.findall('class="name">(.*?)<', page_of(*folders, folders[0]))
    assert names == list(map(str, folders))


def test_a_long_run_is_thinned_and_keeps_its_spike():
    points = [(step, 50.0 if step == 31_337 else 1.0) for step in range(1, 100_001)]
    chart = draw("loss", "", "", [Curve(0, points, [])], 100_000, (560, 250))
    (trace,) = chart.traces
    assert len(trace.readings) < 200
    assert f",{chart.y(50):g} " in trace.band


def test_short_numbers():
    values = (0, 0.1 + 0.2, 2e-5, 1234.56, 9999.9, 25_000, 3.5e9, -1e20)
    assert list(map(short, values)) == ["0", "0.3", "2e-5", "1235", "10k", "25k", "3.5G", "-1e20"]


def test_mistakes(tmp_path, capsys):
    folder = write_run(tmp_path / "runs/run", [])
    for arguments, message in [
        ([tmp_path / "none"], "does not exist"),
        ([tmp_path], "holds neither run.json nor metrics.jsonl"),
        ([folder, "--output", folder / "run.json"], "is not an HTML page"),
        ([folder, "--output", folder / "run.json/x.html"], "cannot write"),
    ]:
        assert main(["report", *map(str, arguments)]) == 2
        assert message in capsys.readouterr().err
