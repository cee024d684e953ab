"""Migration of a Segmenter of format 1 or 2, whose objects are tagged with Groundling 0.1.0 class names."""

from typing import Any

from groundling.core.model_store import SavedModel
from groundling.data.serialization import build_object, read_pooled_array

_TAGS = {
    "Actor": "segment.hierarchical_policy",
    "Body": "segment.space_spec",
    "Call": "segment.skill_call",
    "Chains": "segment.markov_emissions",
    "Chooser": "segment.action_model",
    "Episode": "segment.episode",
    "Gaussians": "segment.gaussian_emissions",
    "Grammar": "segment.action_vocabulary",
    "Lengths": "segment.duration_model",
    "Lexicon": "segment.template_lexicon",
    "Namer": "segment.label_generator",
    "Order": "segment.skill_ngram",
    "Parser": "segment.hsmm",
    "Said": "segment.sentence_template",
    "Senses": "segment.featurizer",
    "Skills": "segment.skill_model",
    "Sl3": "segment.sl3",
    "Span": "segment.span",
    "Track": "segment.time_series",
}


def migrate_state(model: SavedModel) -> dict[str, Any]:
    def decode_node(node: Any) -> Any:
        if not isinstance(node, dict):
            return [*map(decode_node, node)] if isinstance(node, list) else node
        [(name, content)] = node.items()
        if name == "array":
            return read_pooled_array(model.arrays, [*content[:2], *content[2]])
        if name == "tuple":
            return tuple(map(decode_node, content))
        values = {key: decode_node(value) for key, value in content.items()}
        return values if name == "dict" else build_object(_TAGS[name], **values)

    return {key: decode_node(node) for key, node in model.state.items()}
