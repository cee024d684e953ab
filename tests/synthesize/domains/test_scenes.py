"""Synthesis in the `scenes` domain."""

from random import Random

from groundling import Synthesizer


def test_filter_is_synthesized():
    def generate_objects(seed):
        colors = Random(seed).choices(["red", "blue", "Green"], k=6)
        return [
            {"id": index, "color": color, "shape": "cube", "size": "small", "material": "metal"}
            for index, color in enumerate(colors)
        ]

    examples = [
        [
            generate_objects(seed),
            [scene_object for scene_object in generate_objects(seed) if scene_object["color"] == "red"],
        ]
        for seed in range(12)
    ]
    rows = [{"examples": examples[:10], "inputs": [input_value for input_value, _ in examples[10:]]}]
    assert Synthesizer(domain="scenes").fit(rows).predict(rows)[0]["outputs"] == [
        expected for _, expected in examples[10:]
    ]
