import json
import pickle
import sys
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import torch

import groundling
from groundling import InputError
from groundling.translate.log_validation import read_logs

MEANINGS = torch.cartesian_prod(torch.arange(4), torch.arange(4)).repeat(10, 1)
ONE_HOT = torch.nn.functional.one_hot(MEANINGS).flatten(1).float()
MESSAGES = torch.cat([MEANINGS + torch.tensor([1, 5]), torch.zeros(160, 1, dtype=int)], 1)


def save_interaction(path, **fields):
    """Save an EGG interaction: an instance of EGG's class, which is not importable afterwards."""
    interaction_class = type("Interaction", (), {"__module__": "egg.core.interaction"})
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        for name in ("egg", "egg.core", "egg.core.interaction"):
            patch.setitem(sys.modules, name, ModuleType(name))
        sys.modules[interaction_class.__module__].Interaction = interaction_class
        interaction = interaction_class()
        vars(interaction).update(
            {"sender_input": ONE_HOT, "labels": None, "aux": {"acc": torch.ones(160)}} | fields
        )
        torch.save(interaction, path)


def test_messages_are_truncated_to_message_length_in_every_format(working_directory):
    padded_messages = torch.cat([MESSAGES, torch.randint(9, (160, 2))], 1)
    save_interaction("reinforce", message=padded_messages, message_length=torch.full((160,), 3))
    save_interaction(
        "gumbel.pt",
        message=(9.0 * torch.nn.functional.one_hot(padded_messages)).softmax(2),
        message_length=torch.rand(160),
    )
    np.savez(
        "padded.npz", situation=ONE_HOT.numpy(), message=padded_messages.numpy(), message_length=[3] * 160
    )
    for name in ("reinforce", "gumbel.pt", "padded.npz"):
        rows = groundling.read(name)
        assert [row["message"] for row in rows] == MESSAGES.tolist()
        assert [row["situation"] for row in rows] == ONE_HOT.tolist()


def test_continuous_message_is_not_truncated(working_directory):
    save_interaction("dump", message=(messages := torch.randn(160, 4)), message_length=torch.ones(160))
    assert [row["message"] for row in groundling.read("dump")] == messages.tolist()


def test_egg_dump_is_glossed_by_decoded_one_hot_attributes(cli):
    save_interaction("interaction_gpu0", message=MESSAGES)
    result = cli("translate", "interaction_gpu0")
    assert json.loads(result.out.splitlines()[6])["text"] == "attribute 0 = 1 and attribute 1 = 2"
    assert "glossed" in result.err


def test_directory_of_dumps_is_measured_by_epoch(cli):
    permuted_messages = MESSAGES[torch.randperm(16, generator=torch.Generator().manual_seed(0)).repeat(10)]
    for epoch, messages in {1: 0 * MESSAGES, 2: permuted_messages, 10: MESSAGES}.items():
        save_interaction(f"run/interactions/validation/epoch_{epoch}/interaction_gpu0", message=messages)
    result = cli("structure", "run", "--report", "page.html")
    rows = [
        row for row in map(json.loads, result.out.splitlines()) if row["measure"].startswith("positional")
    ]
    assert [(row["epoch"], round(row["value"])) for row in rows] == [(2, 0), (10, 1)]
    assert "epoch 1: the message is constant" in result.err


def test_last_epoch_decides_the_types_of_all_epochs(cli):
    """Only the last epoch's messages show that these integers are coordinates."""
    generator = torch.Generator().manual_seed(0)
    coordinates = torch.randint(80, (160, 2), generator=generator)
    noise = torch.randint(1, 5, (160, 2), generator=generator)
    for epoch, messages in {1: noise, 2: coordinates // 20 + 1}.items():
        save_interaction(
            f"run/validation/epoch_{epoch}/interaction_gpu0", sender_input=coordinates, message=messages
        )
    first_row = json.loads(cli("structure", "run").out.splitlines()[0])
    expected = groundling.topographic_similarity(coordinates, noise, situation_type="numbers")
    assert first_row["value"] == pytest.approx(expected)
    assert groundling.topographic_similarity(coordinates, noise) != pytest.approx(expected)


class UnlistedClass:
    pass


def test_class_outside_the_allow_list_is_rejected(working_directory, monkeypatch):
    module = ModuleType("unlisted")
    module.UnlistedClass = UnlistedClass
    UnlistedClass.__module__ = "unlisted"
    monkeypatch.setitem(sys.modules, "unlisted", module)
    save_interaction("inside", message=MESSAGES, aux={"extra": UnlistedClass()})
    Path("bare.pkl").write_bytes(pickle.dumps(UnlistedClass()))
    np.savez("objects.npz", message=np.array([UnlistedClass()]))
    expected_messages = {
        "inside": "unlisted.UnlistedClass, which is not on the allow-list",
        "bare.pkl": "allow-list",
        "objects.npz": "holds a pickle",
    }
    for name, expected_message in expected_messages.items():
        with pytest.raises(InputError, match=expected_message):
            groundling.read(name)


def test_corrupt_files_raise_input_error(working_directory):
    save_interaction("whole", message=MESSAGES)
    np.savez("whole.npz", message=MESSAGES.numpy())
    np.savez("uneven.npz", message=np.zeros(5), situation=np.zeros(4))
    for name in ("whole", "whole.npz"):
        Path(f"cut-{name}").write_bytes(Path(name).read_bytes()[:900])
    for name, expected_message in {
        "cut-whole": "no whole EGG",
        "cut-whole.npz": "not a whole",
        "uneven.npz": "5 rows",
    }.items():
        with pytest.raises(InputError, match=expected_message):
            groundling.read(name, job="translate")


def test_situations_may_have_decimal_commas(working_directory):
    Path("log.csv").write_text("situation;text\n0,25 1;low\n0,75 2;high\n")
    logs, _ = read_logs(groundling.read("log.csv"), [])
    assert logs["text"].situations.tolist() == [[0.25, 1], [0.75, 2]]


def test_csv_with_text_messages_and_json_situations_is_parsed(working_directory):
    Path("log.csv").write_text('Run 7\nSituation;Message\n"{""x"": 1}";ba ka\n"{""x"": 2}";012\n')
    assert [*groundling.read("log.csv")] == [
        {"situation": {"x": 1}, "message": "ba ka"},
        {"situation": {"x": 2}, "message": "012"},
    ]


@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".xlsx", ".jsonl"])
@pytest.mark.parametrize("message", [3, "3", "a b", [1, 2], [0.25, 1e-9]])
def test_rows_round_trip(working_directory, suffix, message):
    rows = [{"situation": [1, 2], "message": message, "text": "007"}]
    groundling.write(rows, f"log{suffix}")
    assert groundling.read(f"log{suffix}") == rows
