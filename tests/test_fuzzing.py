"""Whatever a file holds, its reader gives a result or a clear error. `--cases 2000` tries more."""

import copy
import json
import random
import shutil
import traceback
from pathlib import Path

import pytest

import dstrain
from dstrain import RunConfig, UserError
from dstrain.checkpoint.manifest import read_manifest
from dstrain.config.run_file import overlay, read_run_file
from dstrain.core.files import sealed
from tests.rig import plans
from tests.rig.data import corpus
from tests.rig.runs import ROOT

pytestmark = pytest.mark.timeout(900)

FIXTURE = Path(__file__).parent / "checkpoint/fixtures/version-1/checkpoint-2"
PIECES = [
    *(
        b'"',
        b"'",
        b",",
        b";",
        b"\t",
        b"\n",
        b"\r",
        b"\0",
        b"\\",
        b":",
        b"#",
        b"-",
        b"?",
        b"%",
        b"|",
    ),
    *(
        b"[",
        b"]",
        b"{",
        b"}",
        b"[" * 2000,
        b'{"a":' * 2000,
        b"/*",
        b"'''",
        b"\xff",
        b"\xef\xbb\xbf",
    ),
    *(b"\\ud800", b"\\u0000", b"&a ", b"*a", b"<<: ", b"!!binary ", b"!!set ", b"!x ", b"---\n"),
    *(b"null", b"NaN", b"1e999", b"-1", b"0", b"9" * 5000, b"auto", b"\x1b[2J", b"\xc2\xb2"),
]
VALUES = [
    *(None, True, False, 0, -1, 1, 0.5, 2**31, 10**30, 10**400, 1e308, float("nan"), float("inf")),
    *(
        "",
        "auto",
        "x",
        "../x",
        "\0",
        "\ud800",
        "9" * 5000,
        [],
        [[]],
        [1, "x"],
        [None],
        {},
        {"a": {}},
    ),
]
CALL = {"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
ROWS = [
    {"prompt": "a, b", "completion": "c"},
    {"text": "line\nbreak"},
    {"input_ids": [1, 2, 3], "labels": [-100, 2, 3]},
    {"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b", "loss": 1}]},
    {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "a"}]},
            {"role": "assistant", "content": "b", "tool_calls": [CALL], "weight": 1},
        ],
        "tools": [CALL],
    },
]
TABLE = b'prompt,completion\r\n"a, ""b""",c\r\nd,"e\nf"\r\ng,h\r\n'


def garbled(content, draw):
    content = bytearray(content)
    for _ in range(draw.choice([1, 1, 2, 5])):
        start = draw.randrange(len(content) + 1)
        end = start + draw.choice([0, 0, 1, 4, 40, len(content)])
        content[start:end] = draw.choice([b"", draw.randbytes(1), *draw.sample(PIECES, 4)])
    return bytes(content)


def with_another_value(tree, draw):
    """Return a copy in which one value, at any depth, is replaced or removed."""
    node = root = copy.deepcopy(tree)
    while True:
        key = draw.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if not (isinstance(node[key], dict | list) and node[key] and draw.random() < 0.8):
            break
        node = node[key]
    if draw.random() < 0.15:
        del node[key]
    else:
        node[key] = draw.choice(VALUES)
    return root


def varied(tree, draw, indent=None):
    if draw.random() < 0.5:
        return garbled(json.dumps(tree, indent=indent).encode(), draw)
    return json.dumps(with_another_value(tree, draw), indent=indent).encode()


def csv_file(folder, draw):
    (file := folder / "rows.csv").write_bytes(garbled(TABLE, draw))
    corpus(str(file), dataset_num_proc=1, skip_bad_rows=draw.random() < 0.3)


def json_lines(folder, draw):
    lines = [json.dumps(ROWS[0]).encode(), varied(draw.choice(ROWS), draw)]
    (file := folder / "rows.jsonl").write_bytes(b"\n".join(draw.sample(lines, 2)))
    corpus(str(file), dataset_num_proc=1, skip_bad_rows=draw.random() < 0.3)


def run_file(folder, draw):
    content = draw.choice(sorted(ROOT.glob("examples/*.yaml"))).read_bytes()
    if draw.random() < 0.5:
        content = garbled(content, draw)
    else:
        name = draw.choice(list(RunConfig.model_fields))
        content = json.dumps({name: draw.choice(VALUES)}).encode()
    (file := folder / "run.yaml").write_bytes(content)
    json.dumps(overlay(read_run_file(file), {}).as_json())


def deepspeed_config(folder, draw):
    config = json.loads(draw.choice(sorted(ROOT.glob("ds_configs/*.json"))).read_text())
    (file := folder / "ds.json").write_bytes(varied(config, draw, indent=1))
    plans.plan(file, output_dir="out")


def manifest(folder, draw):
    """Most get a checksum that is right, as they would from another program."""
    checkpoint = shutil.copytree(FIXTURE, folder / "checkpoint", dirs_exist_ok=True)
    content = json.dumps(sealed(with_another_value(read_manifest(FIXTURE), draw))).encode()
    content = garbled(content, draw) if draw.random() < 0.2 else content
    (checkpoint / "manifest.json").write_bytes(content)
    shutil.rmtree(folder / "exported", ignore_errors=True)
    dstrain.export(checkpoint, folder / "exported")


@pytest.mark.parametrize("read", [csv_file, json_lines, run_file, deepspeed_config, manifest])
def test_a_reader_gives_a_result_or_a_clear_error(tmp_path, pytestconfig, monkeypatch, read):
    monkeypatch.setenv("DSTRAIN_CACHE", str(tmp_path / "cache"))
    cases, accepted, crashes = pytestconfig.getoption("cases") or 80, 0, {}
    for seed in range(cases):
        try:
            read(tmp_path, random.Random(seed))
            accepted += 1
        except UserError as error:
            assert "\x1b" not in str(error)
        except Exception as error:
            crashes.setdefault(
                traceback.format_exception(error, limit=-1)[1], (seed, repr(error)[:200])
            )
    assert not crashes, "\n".join(f"{place}{crash}" for place, crash in crashes.items())
    assert 0 < accepted < cases
