"""Observations are encoded by their actual values, whatever range and dtype their space declares."""

import io
from base64 import b64decode
from dataclasses import replace

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from models.replay import MODELS_DIRECTORY
from PIL import Image
from toy_envs import Doors, door_teacher

import groundling
from groundling import Agent, InputError
from groundling.act.envs.observations import ObservationSpec, infer_observation_specs
from groundling.act.talar.triples import read_row_segments

SHAPE = (16, 24, 3)


class Beacon(Doors):
    """One step: open the door whose third of the image holds `foreground`."""

    def __init__(self, space, background, foreground, dtype=np.float32, edit=None):
        super().__init__()
        self.observation_space = spaces.Dict(mission=self.observation_space["mission"], image=space)
        self.background = background
        self.foreground = foreground
        self.dtype = dtype
        self.edit = edit

    def get_observation(self):
        image = np.full(self.observation_space["image"].shape, self.background, self.dtype)
        width = image.shape[1] // 3
        image[2:-2, width * self.door : width * (self.door + 1)] = self.foreground
        if self.edit:
            self.edit(image, self.np_random)
        return {"mission": "open the lit door", "image": image}


def add_sentinels(image, rng):
    image[rng.random(image.shape) < 0.02] = 65535


def add_color_noise(image, rng):
    image[..., :3] = rng.uniform(0, 255, 3)


def train_agent(env, steps=3000, demos=None):
    return Agent(steps=steps, environments=16, workers=1).fit(
        env, teacher=None if demos else door_teacher, demos=demos
    )


def infer_spec(space, *values):
    [spec] = infer_observation_specs(spaces.Dict(a=space), "mission", [{"a": value} for value in values])
    return spec


ENVS = {
    "fractions declared as bytes": Beacon(spaces.Box(0, 255, SHAPE), 0.1, 0.4),
    "fractions declared as uint8": Beacon(spaces.Box(0, 255, SHAPE, np.uint8), 0.1, 0.4),
    "bytes declared as fractions": Beacon(spaces.Box(0, 1, SHAPE), 20, 120),
    "bytes declared as a mask": Beacon(spaces.Box(0, 1, SHAPE, np.uint8), 20, 120, np.uint8),
    "negative values": Beacon(spaces.Box(0, 1, SHAPE), -2, -1),
    "a mask declared as bytes": Beacon(spaces.Box(0, 255, (40, 48), np.uint8), 0, 1, np.uint8),
    "a small range at a large offset": Beacon(spaces.Box(-np.inf, np.inf, SHAPE), 1e9, 1e9 + 1, np.float64),
    "depth with sentinels": Beacon(
        spaces.Box(0, 65535, (16, 24), np.uint16), 500, 520, np.uint16, add_sentinels
    ),
    "depth beside color": Beacon(spaces.Box(0, 255, (16, 24, 4)), 0.2, 0.6, edit=add_color_noise),
    "a grid beyond its bounds": Beacon(spaces.Box(0, 3, (6, 6), np.int64), 5, 7, np.int64),
    "numbers at a large offset": Beacon(spaces.Box(0, 1, (6, 6), np.float64), 1e9, 1e9 + 1, np.float64),
    "a grid of fractions": Beacon(spaces.Box(0, 255, (6, 6), np.uint8), 0.1, 0.3),
}


@pytest.mark.parametrize("name", ENVS)
def test_a_saved_agent_reads_values_that_differ_from_their_declaration(name, tmp_path):
    train_agent(ENVS[name]).save(tmp_path)
    assert groundling.load(tmp_path).evaluate(ENVS[name], episodes=60, control=False)["success"] > 0.95


@given(st.lists(st.integers(-(10**4), 10**4), min_size=2, max_size=2, unique=True))
def test_pixels_keep_their_order_beyond_the_sampled_range(levels):
    spec = infer_spec(spaces.Box(0, 1, (16, 16)), np.eye(16))
    darker, brighter = spec.encode_observations(
        [{"a": np.full((16, 16), level / 1000)} for level in sorted(levels)]
    )
    assert (darker < brighter).all()


@pytest.mark.parametrize(
    ("space", "sample"), [(spaces.Discrete(3), 1), (spaces.Box(0, 3, (2, 2), np.int64), np.eye(2, dtype=int))]
)
def test_symbols_stay_distinct_beyond_the_sampled_range(space, sample):
    encoded = infer_spec(space, sample).encode_observations(
        [{"a": np.full(space.shape, value)} for value in range(-20, 20)]
    )
    assert len(np.unique(encoded, axis=0)) == 40


@pytest.mark.parametrize("value", [0.5, 1000, -1000])
def test_a_grid_rejects_a_value_that_has_no_symbol(value):
    spec = infer_spec(spaces.Box(0, 3, (2, 2), np.int64), np.eye(2, dtype=int))
    with pytest.raises(InputError, match=f"got {value}; declare it as a Box of floats"):
        spec.encode_observations([{"a": np.full((2, 2), value)}])


def test_triple_vectors_use_the_same_origin_as_observations():
    spec = infer_spec(spaces.Box(0, 1, (2,), np.float64), [5e8, 0], [5e8 + 2, 1])
    [segment] = read_row_segments([{"before": {"a": [5e8, 3]}, "after": [5e8 + 2, 3], "text": "go"}], [spec])
    assert segment.states.tolist() == [[-1, 3], [1, 3]]


def test_dark_image_is_not_a_grid_and_fractional_discrete_value_is_numeric():
    image = np.random.default_rng(0).integers(40, size=(32, 32, 3), dtype=np.uint8)
    assert infer_spec(spaces.Box(0, 255, image.shape, np.uint8), image).value_type == "picture"
    assert infer_spec(spaces.Discrete(4), 0.25).value_type == "numbers"


def test_specs_of_format_1_round_and_clip():
    assert all(
        spec.is_clipped
        for spec in groundling.load(MODELS_DIRECTORY / "act-1")._fitted_network.config.observation_specs
    )
    [spec] = train_agent(ENVS["negative values"])._fitted_network.config.observation_specs
    spec = replace(spec, is_clipped=True)
    levels = [{"image": np.full(SHAPE, level)} for level in (-3, -1.75, 0)]
    assert spec.encode_observations(levels)[:, 0, 0, 0].tolist() == [0, 64, 255]
    choices = replace(ObservationSpec(["a"], "choices", [], 0, 1), is_clipped=True)
    assert choices.encode_observations([{"a": 1}, {"a": 2}]).tolist() == [[0, 1], [0, 0]]


def record_demonstrations(env):
    return [
        {"episode": seed, "observation": env.reset(seed=seed)[0], "action": door_teacher(env, None)}
        for seed in range(30)
    ]


def test_demonstrations_are_read_on_the_environments_scale():
    env = ENVS["fractions declared as bytes"]
    agent = train_agent(env, 12_000, demos=record_demonstrations(env))
    assert agent.evaluate(env, episodes=60, control=False)["success"] == 1
    with pytest.raises(InputError, match=r"reaches 120 in the demonstrations and 0\.4 in the environment"):
        train_agent(env, demos=record_demonstrations(ENVS["bytes declared as fractions"]))


@pytest.mark.parametrize("render_mode", [None, "rgb_array"])
def test_clip_rescales_float_frames(render_mode):
    class Rendered(Beacon):
        def render(self):
            return self.get_observation()["image"]

    env = Rendered(spaces.Box(0, 255, SHAPE), 0.1, 0.4)
    env.render_mode = render_mode
    html = train_agent(env).evaluate(env, episodes=5, clips=1).html()
    content = b64decode(html.split("data:image/webp;base64,")[1].split('"')[0])
    darkest, brightest = Image.open(io.BytesIO(content)).convert("L").getextrema()
    assert darkest < 70 and brightest == 255


@pytest.mark.parametrize(
    ("space", "fill_value", "value_type", "encoded_shape"),
    [
        (spaces.Box(0, 255, (7, 7, 3), np.uint8), 10, "grid", (7, 7, 3)),
        (spaces.Box(0, 255, (24, 24, 3), np.uint8), 200, "picture", (24, 24, 3)),
        (spaces.Box(0, 255, (64, 64), np.uint8), 0, "picture", (64, 64, 1)),
        (spaces.Box(0, 1, (3, 48, 64)), 1, "picture", (48, 64, 3)),
        (spaces.Box(-1, 9, (40, 40), np.int64), 9, "grid", (40, 40, 1)),
        (spaces.Box(-1, 1, (5, 3)), 1, "numbers", (15,)),
        (spaces.MultiDiscrete([2, 4]), 1, "choices", (8,)),
    ],
)
def test_inferred_value_type_and_encoded_shape(space, fill_value, value_type, encoded_shape):
    samples = [{"a": np.full(space.shape, fill_value, space.dtype)}]
    [spec] = infer_observation_specs(spaces.Dict(a=space, mission=spaces.Text(9)), "mission", samples)
    assert (spec.value_type, spec.encoded_shape, spec.encode_observations(samples).shape[1:]) == (
        value_type,
        encoded_shape,
        encoded_shape,
    )
