"""Train the tiny PyTorch models of this directory, and store their predictions.

    PYTHONPATH=src:tests python -m models.generate NAME...

It adds the named models for the current format version, and never replaces one: a committed model stands
for the files that users saved with that release. Each line of a model's `.jsonl` file holds an `input` row
and the `expected` values of the keys that the model adds to it.
"""

import json
import sys
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from unittest.mock import patch

import tokenizers
import transformers
from helpers import drop_columns
from models import replay
from planted import generate_images, save_tiny_resnet
from toy_envs import Levers, lever_teacher

import groundling
from groundling.core import model_store
from groundling.describe import captioner
from groundling.segment.policy import network, sl3, t5
from groundling.worlds import shapes

FETCHED_OBJECTS = ("mug", "cup", "pan")


def train_talar():
    agent = groundling.Agent(method="talar", encoder="words", steps=4000, environments=16, workers=1)
    agent.fit(Levers, triples=lever_teacher)
    observations = [Levers(reworded=seed % 2).reset(seed=seed)[0] for seed in range(16)]
    return agent, [row | {"levers": row["levers"].round(3).tolist()} for row in observations]


def train_milan():
    if not replay.BACKBONE_DIRECTORY.exists():
        save_tiny_resnet(replay.BACKBONE_DIRECTORY, depth=1)
    paint_indices, paints = [0, 1, 2, 3] * 4, list(shapes.COLORS)
    descriptions = [{"unit": unit, "text": f"{paints[i]} shapes"} for unit, i in enumerate(paint_indices)]
    with patch.multiple(captioner, **replay.SMALL_CAPTIONER_SIZES):
        describer = replay.create_milan_describer(paint_indices).fit(
            generate_images(40), descriptions=descriptions
        )
    return describer, [{"paint_index": index} for index in (3, 0, 2, 1)]


def create_transition(state_form, rng):
    if state_form == "fields":
        before, (x, y) = [rng.randint(-500, 500) / 100 for _ in "xy"], rng.choice([(1, 0), (0, -1)])
        return {"before": before, "text": f"east {x} north {y}", "after": [before[0] + x, before[1] + y]}
    letters, is_append = rng.choices("ab", k=rng.randint(2, 3)), rng.random() < 0.5
    states = letters, [*letters, "z"] if is_append else letters[:-1]
    before, after = ([state, ["a"]] if state_form == "grids" else "".join(state) for state in states)
    return {"before": before, "text": "add one" if is_append else "drop the last", "after": after}


def train_neural(state_form):
    rng = Random(0)
    rows = [create_transition(state_form, rng) for _ in range(240)]
    follower = groundling.Follower(method="neural", width=12)
    return follower.fit(drop_columns(rows[:200], "text") + rows[200:232]), drop_columns(rows[232:], "after")


def create_fetch_episode(name):
    return {
        "goal": f"fetch the {name}",
        "steps": [{"near": near} for near in ("door", "table", name)],
        "actions": ["walk", "walk", f"grab {name}"],
        "plan": [f"find the {name}", f"take the {name}"],
    }


def fit_segmenter(**settings):
    """Return a Segmenter, and input rows that exercise its labeller, its planner and its policy."""
    episodes = [create_fetch_episode(name) for name in FETCHED_OBJECTS]
    segmenter = groundling.Segmenter(**settings).fit(episodes * 4)
    goals = [{"goal": goal} for goal in ("fetch the mug", "fetch the pan", "fetch the")]  # last: uncertain
    rollouts = [
        {"goal": episode["goal"], "observations": [*episode["steps"], episode["steps"][-1]]}
        for episode in episodes
    ]
    return segmenter, [*drop_columns(episodes, "plan"), *goals, *rollouts]


def train_actor():
    with patch.object(network, "HIDDEN_SIZE", 16):
        segmenter, rows = fit_segmenter()
        segmenter.policy()  # trains the actor
    return segmenter, rows


def save_random_t5(directory):
    words = (
        "<pad> </s> <unk> label: plan: do: see: walk: ; a fetch find take the walk grab door table".split()
    )
    words += [*FETCHED_OBJECTS, *(f"{name}:" for name in FETCHED_OBJECTS)]
    vocabulary = {word: index for index, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    tokenizer.normalizer = tokenizers.normalizers.Replace(";", " ;")
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "$A </s>", special_tokens=[("</s>", 1)]
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", eos_token="</s>", unk_token="<unk>"
    ).save_pretrained(directory)
    transformers.set_seed(0)
    config = transformers.T5Config(
        vocab_size=len(words), d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=4
    )
    transformers.T5Model(config).save_pretrained(directory)


def train_sl3():
    with (
        TemporaryDirectory() as temporary,
        patch.object(sl3, "MAX_EPOCHS", 400),
        patch.object(t5, "LEARNING_RATE", 5e-3),
    ):
        save_random_t5(directory := Path(temporary, "random-t5"))
        return fit_segmenter(method="sl3", pretrained=str(directory))


TRAIN_FUNCTIONS = {
    "act-talar": train_talar,
    "describe-milan": train_milan,
    "follow-neural-fields": lambda: train_neural("fields"),
    "follow-neural-grids": lambda: train_neural("grids"),
    "follow-neural-sequences": lambda: train_neural("sequences"),
    "segment-actor": train_actor,
    "segment-sl3": train_sl3,
}


def generate_model(name, model_directory):
    job, rows = TRAIN_FUNCTIONS[name]()
    job.save(model_directory)
    results = replay.REPLAY_FUNCTIONS[name](groundling.load(model_directory), rows)
    with model_directory.with_suffix(".jsonl").open("w") as file:
        for row, result in zip(rows, results, strict=True):
            expected = {key: value for key, value in result.items() if key not in row}
            print(json.dumps({"input": row, "expected": expected}), file=file)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        if not (directory := replay.MODELS_DIRECTORY / f"{name}-{model_store.FORMAT_VERSION}").exists():
            generate_model(name, directory)
