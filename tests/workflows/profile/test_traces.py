"""The arithmetic on traces, on small ones whose answers can be worked out on paper."""

import pytest

from dstrain.workflows.profile.operators import Operator, operators
from dstrain.workflows.profile.timeline import Timeline


def span(name, start, end, kind="cpu_op", launch=None):
    times = {"ts": start * 1e6, "dur": (end - start) * 1e6}
    return {"ph": "X", "cat": kind, "name": name, "tid": 1, "args": {"External id": launch}} | times


def memory(at, address, size):
    facts = {"Addr": address, "Bytes": size, "Device Type": 0}
    return {"ph": "i", "name": "[memory]", "tid": 1, "ts": at * 1e6, "args": facts}


def marks(**parts):
    return [span(f"dstrain: {part}", *ends, "user_annotation") for part, ends in parts.items()]


@pytest.mark.parametrize(
    ("work", "collective"),
    [
        (("aten::mm", "cpu_op"), ("gloo:all_reduce", "user_annotation")),
        (("sm90_gemm", "kernel"), ("ncclDevKernel_AllReduce", "kernel")),
    ],
)
def test_a_collective_costs_only_what_no_computation_hides(work, collective):
    events = marks(steps=(0, 20), data=(0, 1), forward=(1, 5), backward=(5, 17), optimizer=(17, 19))
    events += [span(work[0], 1, 4, work[1]), span(work[0], 5, 10, work[1])]
    timeline = Timeline([*events, span(collective[0], 8, 17, collective[1])])
    latecomer = {collective[0]: [3e6]}
    assert timeline.seconds([timeline.collective_lengths(), latecomer]) == {
        **{"data": 1, "forward": 4, "backward": 5, "optimizer": 2, "other": 1},
        **{"idle": 4, "communication": 3},
    }
    assert timeline.seconds_between_operators() == 1


def test_an_operator_is_charged_only_for_its_own_time_and_what_it_asks_for():
    events = [span("aten::linear", 0, 10), span("aten::mm", 1, 9), span("aten::empty", 2, 3)]
    events += [span("aten::add", 10, 13), memory(2.5, 1, 100), memory(4, 2, 30), memory(5, 2, -30)]
    events += [memory(11, 2, 50), memory(12, 1, -100), memory(12.5, 1, 10)]
    assert operators(events, "cpu", steps=1) == [
        Operator("aten::mm", 1, 7, 130, 100),
        Operator("aten::add", 1, 3, 60, 50),
        Operator("aten::linear", 1, 2, 0, 0),
        Operator("aten::empty", 1, 1, 0, 0),
    ]


def test_on_a_gpu_it_is_charged_for_its_kernels():
    events = [span("aten::mm", 0, 1, launch=7), span("sm90_gemm", 1, 9, "kernel", launch=7)]
    assert operators(events, "cuda", steps=2) == [Operator("aten::mm", 0.5, 4, 0, 0)]
