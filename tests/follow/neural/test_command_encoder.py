import torch

from groundling.follow.neural.command_encoder import CommandEncoder


def test_padding_does_not_change_command_logits():
    encoder = CommandEncoder((2, 3), 8)
    encoder.extend_vocabulary("a b c d", "")
    short_ids, long_ids = encoder.to_token_ids("a", ""), encoder.to_token_ids("a b c d", "")
    assert torch.allclose(encoder([short_ids, long_ids])[0], encoder([short_ids])[0], atol=1e-6)
