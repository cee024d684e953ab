import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from groundling.follow.neural.grid_codec import GridCodec
from groundling.follow.neural.record_codec import RecordCodec
from groundling.follow.neural.sequence_codec import SequenceCodec
from groundling.nn.seeding import use_seed

grids = st.lists(st.lists(st.sampled_from([0, 1, "x"]), max_size=4), min_size=1, max_size=4)


@given(grids, grids)
def test_gathered_convolution_matches_conv2d(first_grid, second_grid):
    pair = first_grid[: len(second_grid)], second_grid[: len(first_grid)]
    with use_seed(0), torch.no_grad():
        codec = GridCodec(GridCodec.infer_spec([pair]), 8)
        states = codec.to_tensors([pair])
        kernel = codec.encoder_conv.weight.view(8, 3, 3, -1).permute(0, 3, 1, 2)
        before_features, after_features = (
            functional.conv2d(
                functional.one_hot(functional.pad(cells, (1, 1, 1, 1)).long(), kernel.shape[1])
                .float()
                .permute(0, 3, 1, 2),
                kernel,
                codec.encoder_conv.bias,
            ).relu()
            for cells in states
        )
        assert torch.allclose(
            codec.encode(*states).flatten(1),
            codec.encoder_head((after_features - before_features).sum((2, 3))),
            atol=1e-5,
        )
    assert codec.to_state(states[1][0], pair[0]) == pair[1]


@pytest.mark.parametrize(
    ("codec_class", "state"),
    [
        (SequenceCodec, "żółw"),
        (SequenceCodec, {"bag": ['a "b", [c]', 1.5], "x": None}),
        (RecordCodec, {"time": 1.7e9 + 0.5, "door": "shut", "at": [1, 2]}),
    ],
)
def test_state_round_trips_through_tensor(codec_class, state):
    codec = codec_class(codec_class.infer_spec([(state, state)]), 8)
    assert codec.to_state(codec.to_tensors([(state, state)])[1][0], state) == state
