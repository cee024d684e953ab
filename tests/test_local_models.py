"""Jobs that were saved with a pretrained model from a directory, which has since moved."""

import json
from collections.abc import Callable
from typing import NamedTuple

import huggingface_hub
import pytest
from models.replay import create_paint_network
from planted import OFFLINE, generate_images, get_painted_settings, save_tiny_resnet
from tiny_models import save_bert, save_siglip, save_t5
from toy_envs import Levers, lever_teacher

import groundling
from groundling import Agent, Describer, Explainer, InputError, Matcher, Rescorer, Segmenter
from groundling.core import model_store
from groundling.describe import captioner
from groundling.nn.model_names import get_saved_name
from groundling.segment.policy import sl3

COMMANDS = [{"text": "turn on the lamp", "label": "on"}, {"text": "open it", "label": "open"}]
DETECTIONS = [{"scores": {"oven": 0.4, "bed": 0.6}, "context": room} for room in ("kitchen", "bedroom")]
EPISODES = [{"goal": "fetch", "actions": ["walk", "grab"], "plan": ["find", "take"]}] * 3
DESCRIPTIONS = [{"layer": "1", "unit": unit, "text": ["red", "green"][unit % 2]} for unit in range(10)]
PHRASES = {"phrases": ["red", "green"], "only_phrases": True}


class Case(NamedTuple):
    setting: str
    save_pretrained: Callable
    fit: Callable  # from the directory to a job
    use: Callable  # from a job to a result that needs the directory


def fit_talar(directory):
    agent = Agent(method="talar", code="frozen", encoder=directory, steps=16, environments=4, workers=1)
    return agent.fit(Levers, teacher=lever_teacher, triples=lever_teacher)


def refit_milan(describer):
    describer.network = create_paint_network([0, 1] * 5)
    return describer.fit(generate_images(8), descriptions=DESCRIPTIONS)


def rescore_pictures(job):
    job.network = get_painted_settings()["network"]
    return job.predict(generate_images(8, seed=1))


CASES = {
    "match": Case(
        "encoder",
        save_bert,
        lambda directory: Matcher(encoder=directory).fit(COMMANDS),
        lambda job: job.predict([{"text": "switch the light on"}]),
    ),
    "talar": Case(
        "encoder",
        save_bert,
        fit_talar,
        lambda job: job._code_network.language.encode_missions(["a new mission"]).tolist(),
    ),
    "rescore": Case(
        "lm",
        save_t5,
        lambda directory: Rescorer(lm=directory, method="lampp").fit(DETECTIONS),
        lambda job: job.predict([DETECTIONS[0] | {"context": "garage"}]),
    ),
    "sl3": Case(
        "pretrained",
        save_t5,
        lambda directory: Segmenter(method="sl3", pretrained=directory, workers=1).fit(EPISODES),
        lambda job: job.fit(EPISODES).predict([{"goal": "fetch"}]),
    ),
    "explain-encoder": Case(
        "encoder",
        save_bert,
        lambda directory: Explainer(**get_painted_settings(encoder=directory), workers=1).fit(
            generate_images(20)
        ),
        lambda job: job.find("red"),
    ),
    "describe-pretrained": Case(
        "pretrained",
        save_siglip,
        lambda directory: Describer(**get_painted_settings(pretrained=directory), **PHRASES, crops=0).fit(
            generate_images(12)
        ),
        rescore_pictures,
    ),
    "describe-backbone": Case(
        "backbone",
        save_tiny_resnet,
        lambda directory: refit_milan(Describer(method="milan", layer="1", backbone=directory, **OFFLINE)),
        lambda job: refit_milan(job).rows,
    ),
}


@pytest.fixture(autouse=True)
def forbid_hub_requests(monkeypatch):
    """Requests are recorded as well as refused, since libraries catch the error."""
    urls = []

    def refuse_request(_, request, **__):
        urls.append(str(request.url))
        raise ConnectionError(request.url)

    monkeypatch.setattr(type(huggingface_hub.get_session()), "send", refuse_request)
    yield
    assert urls == []


@pytest.fixture(autouse=True)
def shorten_training(monkeypatch):
    monkeypatch.setattr(sl3, "MAX_EPOCHS", 1)
    monkeypatch.setattr(captioner, "EPOCHS", 1)
    monkeypatch.setattr(captioner, "HIDDEN_SIZE", 8)


def remove_dot(model_directory, setting):
    """Write the setting as Groundling 0.1.0 did."""
    model = model_store.load_model(model_directory)
    model.settings[setting] = model.settings[setting].removeprefix("./")
    model_store.save_model(model, model_directory)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_moved_directory_is_never_sought_on_the_hub_and_can_be_set_again(working_directory, case):
    directory = working_directory / "weights" / "my_model"
    case.save_pretrained(directory)
    job = case.fit(directory)
    job.save("model")
    assert not any(
        str(working_directory).encode() in path.read_bytes()
        for path in (working_directory / "model").iterdir()
    )
    expected = case.use(job)
    moved_directory = directory.rename(working_directory / "renamed")

    for _ in ("current", "released"):
        loaded = groundling.load("model")
        remedy = f"pass its path with --{case.setting}, or in Python set job.{case.setting}"
        with pytest.raises(InputError, match=f"my_model: .* {remedy}"):
            case.use(loaded)
        remove_dot(working_directory / "model", case.setting)
    setattr(loaded, case.setting, moved_directory)
    assert case.use(loaded) == expected


def test_command_line_remedy_works_for_a_renamed_directory(cli, working_directory):
    groundling.write(COMMANDS, "known.csv")
    groundling.write([{"text": "switch the light on"}], "new.csv")
    directory = save_bert(working_directory / "weights" / "encoder")
    assert cli("match", "known.csv", "--encoder", "weights/encoder", "--save", "model").status == 0
    command = ("match", "new.csv", "--model", "model")
    expected = cli(*command).out
    assert json.loads(expected)["best"] in ("on", "open")

    moved_directory = directory.rename(working_directory / "renamed")
    assert "pass its path with --encoder" in cli(*command).err
    assert cli(*command, "--encoder", moved_directory).out == expected
    assert (
        "does not reproduce" in cli(*command, "--encoder", save_bert(working_directory / "other", seed=1)).err
    )


def test_another_image_text_model_is_refused(working_directory):
    describer = CASES["describe-pretrained"].fit(save_siglip(working_directory / "original"))
    describer.pretrained = save_siglip(working_directory / "other", seed=1)
    with pytest.raises(InputError, match="not the image-text model that the job was fitted with"):
        rescore_pictures(describer)


def test_saved_names_distinguish_directories_from_hub_ids(working_directory):
    for name in ("owner/local", "words"):
        (working_directory / name).mkdir(parents=True)
    expected = {
        "owner/remote": "owner/remote",
        "owner/local": "./owner/local",
        "./owner/missing": "./owner/missing",
        str(working_directory / "owner/local"): "./local",
        "words": "words",
        str(working_directory / "words"): "./words",
    }
    assert {name: get_saved_name(name) for name in expected} == expected
