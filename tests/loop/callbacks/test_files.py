from dstrain.core.protocols import Progress
from dstrain.core.run_files import read_log
from dstrain.loop.callbacks.log_files import MetricsFile, Starts


def test_a_resume_drops_later_and_torn_lines(tmp_path):
    file = tmp_path / "metrics.jsonl"
    file.write_text('{"step": 1}\n{"step": 1, "eval_loss": 2}\n{"step": 2}\n{"step": 3, "lo')
    MetricsFile(file).on_start(Progress(total_steps=9, step=1))
    assert file.read_text() == '{"step": 1}\n{"step": 1, "eval_loss": 2}\n'


def test_a_metrics_file_that_cannot_be_written_interrupts_the_run(tmp_path):
    progress = Progress(total_steps=9, step=1)
    MetricsFile(tmp_path).on_log(progress, {"loss": 1.0})
    assert progress.interruption == f"a failed write to {tmp_path}"


def test_going_back_to_an_earlier_checkpoint_forgets_later_resumes(tmp_path):
    file = tmp_path / "starts.jsonl"
    for step in (0, 2, 6, 4):
        Starts(file, "DDP").on_start(Progress(total_steps=9, step=step))
    assert [line["step"] for line in read_log(file)] == [0, 2, 4]
