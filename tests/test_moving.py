"""What docs/moving.md tells the users of other trainers."""

import json
import re

from dstrain import RunConfig
from dstrain.config.run_file import read_run_file
from tests.rig.runs import DDP1, ROOT

PAGE = (ROOT / "docs/moving.md").read_text()


def test_every_option_that_it_names_exists():
    of_commands = {"nproc", "merge", "config", "dialect"}
    assert set(re.findall(r"`--(\w+)", PAGE)) - RunConfig.model_fields.keys() <= of_commands


def test_the_file_in_trls_names_trains(train, model, tmp_path):
    (tmp_path / "trl.yaml").write_text(re.search(r"```yaml\n(.*?)```", PAGE, re.DOTALL)[1])
    turns = [{"role": "user", "content": "w1 w2"}, {"role": "assistant", "content": "w3"}]
    (tmp_path / "rows.jsonl").write_text(f"{json.dumps({'messages': turns})}\n" * 16)
    local = {"model_name_or_path": model, "dataset": tmp_path / "rows.jsonl"}
    result = train(DDP1, read_run_file(tmp_path / "trl.yaml") | local)
    assert result.step == 2
    assert json.loads((result.output_dir / "adapter_config.json").read_text())["r"] == 8
