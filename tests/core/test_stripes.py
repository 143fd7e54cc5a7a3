import itertools

import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from dstrain.checkpoint.stored import StoredSlice, StoredTensor
from dstrain.core.stripes import Stripes


def cuts(data, size):
    inner = data.draw(st.sets(st.integers(0, size), max_size=3))
    return list(itertools.pairwise(sorted({0, size, *inner})))


def boxes(data, whole):
    """Cut a tensor along its first two dimensions, and yield each box with its stripes."""
    columns = cuts(data, whole.shape[1])
    for top, bottom in cuts(data, len(whole)):
        for left, right in columns:
            box = whole[top:bottom, left:right]
            yield box.flatten(), Stripes.of_box(whole.shape, (top, left), box.shape)


@given(st.data(), st.lists(st.integers(1, 5), min_size=2, max_size=3))
def test_any_split_is_read_back_as_any_other(tmp_path_factory, data, shape):
    whole = torch.arange(torch.Size(shape).numel()).view(shape)
    file, tensors, slices = tmp_path_factory.getbasetemp() / "stripes", {}, []
    for values, stripes in boxes(data, whole):
        for start, end in cuts(data, len(values)):
            tensors[key := str(len(tensors))] = values[start:end].clone()
            slices.append(StoredSlice(file, key, start, end - start, stripes))
    save_file(tensors, file)
    stored = StoredTensor(shape=tuple(shape), dtype=whole.dtype, slices=slices)
    assert torch.equal(stored.read_full(), whole)
    for values, stripes in boxes(data, whole):
        for start, end in cuts(data, len(values)):
            assert torch.equal(stored.read(start, end - start, stripes=stripes), values[start:end])
