"""Each neural job on a GPU, beside the CPU. `make test-cuda` runs these, and `make test` leaves them out."""

import gymnasium
import numpy as np
import pytest
import tokenizers
import torch
import transformers
from helpers import drop_columns
from planted import save_tiny_resnet
from toy_envs import Levers, lever_teacher

import groundling
from groundling import worlds
from groundling.data.images.sources import FULL_IMAGE_BOX, ImageSource
from groundling.rescore.lm.local_model import LocalLanguageModel
from groundling.text.sentence_encoder import SentenceEncoder
from groundling.units.image_text_encoder import load_image_text_encoder
from groundling.worlds import errands, shapes

WORDS = "<pad> </s> <unk> red green blue cup mug find take the fetch walk grab ;".split()
SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
IMAGES = [scene.picture for scene in shapes.scenes(80)]


@pytest.fixture(autouse=True)
def gpu_is_used():
    count = torch.cuda.memory_stats().get("allocation.all.allocated", 0)
    yield
    assert torch.cuda.memory_stats()["allocation.all.allocated"] > count


def run_on_gpu(compute_result):
    with groundling.using(device="cuda"):
        return compute_result()


def save_model(model, directory):
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: index for index, w in enumerate(WORDS)}, "<unk>")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "$A </s>", special_tokens=[("</s>", 1)]
    )
    special = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(directory)
    model.save_pretrained(directory)
    return str(directory)


def save_t5(directory):
    config = transformers.T5Config(
        vocab_size=len(WORDS), d_model=96, d_kv=24, d_ff=96, num_layers=1, num_heads=4
    )
    config.decoder_start_token_id = 0
    return save_model(transformers.T5ForConditionalGeneration(config), directory)


@pytest.mark.parametrize("activation", ["gelu", "relu"])
def test_sentence_vectors_agree(tmp_path, activation):
    name = save_model(
        transformers.BertModel(transformers.BertConfig(hidden_act=activation, **SMALL)), tmp_path
    )

    def compute_result():
        return SentenceEncoder(name)(["red cup", "take the blue mug"])

    assert run_on_gpu(compute_result) == pytest.approx(compute_result(), abs=1e-3)


@pytest.mark.parametrize("is_t5", [True, False])
def test_language_models_agree(tmp_path, is_t5):
    causal = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=32, n_layer=1, n_head=2))
    name = save_t5(tmp_path) if is_t5 else save_model(causal, tmp_path)

    def compute_result():
        return LocalLanguageModel(name, None).score_completions("take the", ["red cup", "mug"])

    assert run_on_gpu(compute_result) == pytest.approx(compute_result(), abs=1e-2)


def test_image_text_vectors_agree(tmp_path, monkeypatch):
    config = transformers.SiglipConfig(text_config=SMALL, vision_config=SMALL | {"image_size": 112})
    name = save_model(transformers.SiglipModel(config), tmp_path / "model")
    transformers.SiglipImageProcessorPil(size={"height": 112, "width": 112}).save_pretrained(name)

    def compute_result(cache):
        monkeypatch.setenv("GROUNDLING_CACHE", str(tmp_path / cache))
        model = load_image_text_encoder(name)
        return np.vstack(
            [
                *model.encode_regions([(ImageSource("one", IMAGES[0]), FULL_IMAGE_BOX)]),
                model.encode_phrases(["red cup"]),
            ]
        )

    assert run_on_gpu(lambda: compute_result("gpu")) == pytest.approx(compute_result("cpu"), abs=1e-2)


def test_units_get_the_same_words_and_the_network_is_left_where_it_was(tmp_path):
    network = shapes.painted_network()
    settings = {"network": network, "layer": "1", "pretrained": "colours", "encoder": "words"}

    def compute_result():
        describer = groundling.Describer(**settings).fit(IMAGES)
        editor = describer.editor(describer.find("green"))
        editor.export(tmp_path / "edited.safetensors", IMAGES, force=True)
        formulas = [row["formula"] for row in groundling.Explainer(**settings).fit(IMAGES).rows]
        return formulas, [row["text"] for row in describer.rows], editor.evaluate(IMAGES)["after"]

    assert run_on_gpu(compute_result) == compute_result()
    assert next(network.parameters()).is_cpu


def test_milan_learns(tmp_path):
    paints, order = [*shapes.COLORS], [0, 1, 2, 3] * 6
    network = torch.nn.Sequential(shapes.painted_network()[0], torch.nn.Conv2d(4, 24, 1, bias=False))
    network[1].weight.data = torch.eye(4)[order, :, None, None]
    settings = {
        "method": "milan",
        "backbone": save_tiny_resnet(tmp_path),
        "pretrained": "colours",
        "encoder": "words",
    }
    descriptions = [{"unit": unit, "text": paints[paint]} for unit, paint in enumerate(order[:20])]
    job = run_on_gpu(
        lambda: groundling.Describer(network=network, layer="1", **settings).fit(
            IMAGES, descriptions=descriptions
        )
    )
    assert [row["text"] for row in job.rows[20:]] == paints


def test_sl3_learns(tmp_path):
    rows = [
        {
            "goal": f"fetch the {object_name}",
            "actions": ["walk", f"grab {object_name}"],
            "plan": [f"find the {object_name}", f"take the {object_name}"],
        }
        for object_name in ("mug", "cup") * 60
    ]
    job = run_on_gpu(lambda: groundling.Segmenter(method="sl3", pretrained=save_t5(tmp_path)).fit(rows))
    assert job.predict(drop_columns(rows[1:2], "plan"))[0]["spans"] == [
        [0, 1, "find the cup"],
        [1, 2, "take the cup"],
    ]


@pytest.mark.parametrize("world", ["rover", "blocks", "strings"])
def test_codes_are_as_good(world):
    def compute_result():
        follower = groundling.Follower(method="neural", effort=0.5).fit(worlds.experience(world, 2000))
        return follower._neural_learner.stats.explained_fraction

    assert run_on_gpu(compute_result) >= compute_result() - 0.2


@pytest.mark.parametrize(("view", "workers"), [("grid", 2), ("picture", 1), ("vector", 1)])
def test_an_agent_learns_and_opens_without_the_gpu(tmp_path, view, workers):
    env, agent = ("groundling/Errands-v0", {"view": view}), groundling.Agent(steps=40_000, workers=workers)
    run_on_gpu(lambda: agent.fit(*env, teacher=errands.teacher)).save(tmp_path)
    scores = groundling.load(tmp_path).evaluate(*env, episodes=200)
    assert scores["success"] > scores["success_shuffled"] + 0.2


def large_errands():
    env, image_space = errands.ErrandsEnv("picture"), gymnasium.spaces.Box(0, 255, (48, 48, 3), np.uint8)
    return gymnasium.wrappers.TransformObservation(
        env,
        lambda observation: observation | {"view": np.pad(observation["view"], [(4, 4), (4, 4), (0, 0)])},
        gymnasium.spaces.Dict(view=image_space, mission=env.observation_space["mission"]),
    )


@pytest.mark.parametrize(
    ("settings", "env", "teacher"),
    [
        ({"network": "paper"}, large_errands, None),
        ({"method": "talar", "encoder": "words"}, Levers, lever_teacher),
    ],
)
def test_the_other_networks_train(settings, env, teacher):
    agent = run_on_gpu(lambda: groundling.Agent(steps=3000, workers=1, **settings).fit(env, teacher=teacher))
    assert agent.summary["steps"] >= 3000 and agent.predict(env, episodes=4)
