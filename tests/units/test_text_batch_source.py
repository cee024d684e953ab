import numpy as np
import pytest
import tokenizers
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from planted import OFFLINE, capture_activations, capture_layer
from torch import nn

from groundling import Explainer, InputError
from groundling.units.capture import compute_class_scores
from groundling.units.network import Network
from groundling.units.text_batch_source import TextBatchSource

SPECIAL_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
WORDS = ["dog", "cat", "runs", "sleeps", "the", "a"]
VOCABULARY = {token: index for index, token in enumerate(SPECIAL_TOKENS + WORDS)}
BOS_ID = VOCABULARY["[CLS]"]
MAX_LENGTH = 12
SIZES = {"vocab_size": 11, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


def make_texts(count=40):
    rng = np.random.default_rng(0)
    return [" ".join(rng.choice(WORDS, rng.integers(1, 9))).capitalize() for _ in range(count)]


def make_backend():
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(VOCABULARY, "[UNK]"))
    backend.normalizer = tokenizers.normalizers.Lowercase()
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return backend


def make_tokenizer(**options):
    """Like GPT-2's, it has a BOS token and does not add it."""
    special_tokens = {"pad_token": "[PAD]", "unk_token": "[UNK]", "bos_token": "[CLS]"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=make_backend(), **special_tokens | options)


def make_model(name, **options):
    torch.manual_seed(0)
    config = getattr(transformers, f"{name}Config")(
        **SIZES, max_position_embeddings=MAX_LENGTH, initializer_range=0.5, **options
    )
    return getattr(transformers, f"{name}Model")(config).eval()


def compute_unbatched_activations(model, layer, texts, prefix=(BOS_ID,), suffix=(), unit_count=8):
    """The reference: tokens x units, from one unpadded text at a time."""
    outputs = []
    rows = []
    with model.get_submodule(layer).register_forward_hook(lambda *call: outputs.append(call[2])):
        for text in texts:
            token_ids = [*prefix, *(VOCABULARY[word] for word in text.lower().split()), *suffix][:MAX_LENGTH]
            model(torch.tensor([token_ids]))
            rows.append(
                outputs[-1].detach().reshape(-1, unit_count)[len(prefix) : len(token_ids) - len(suffix)]
            )
    return torch.cat(rows).numpy()


def capture_tokens(network, layer, texts):
    return capture_activations(network, layer, texts)[..., 0, 0]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("padding", ["longest", "max_length"])
@pytest.mark.parametrize("form", ["tokenizer", "encoding", "dict", "ids"])
def test_activations_equal_those_of_each_text_alone(side, padding, form):
    tokenizer = make_tokenizer(padding_side=side)
    model = make_model("GPT2")
    texts = make_texts()

    def preprocess(texts):
        batch = tokenizer(texts, padding=padding, max_length=10, truncation=True, return_tensors="pt")
        return {"encoding": batch, "dict": dict(batch), "ids": batch["input_ids"]}[form]

    network = (model, tokenizer if form == "tokenizer" else preprocess)
    assert np.allclose(
        capture_tokens(network, "ln_f", texts), compute_unbatched_activations(model, "ln_f", texts), atol=1e-4
    )
    assert capture_layer(network, "ln_f", texts).probe.tokens[1] == " ".join(texts).split()


@settings(max_examples=10)
@given(st.lists(st.lists(st.sampled_from(WORDS), max_size=15).map(" ".join), max_size=8))
def test_any_lengths_match_the_reference_with_one_bos_token(texts):
    model = make_model("GPT2")
    texts = [*texts, "the dog runs"]
    actual = capture_tokens((model, make_tokenizer(pad_token=None)), "ln_f", [*texts, "[CLS] a cat"])
    assert np.allclose(actual, compute_unbatched_activations(model, "ln_f", [*texts, "a cat"]), atol=1e-4)


def test_bidirectional_model_gets_no_bos_token():
    model = make_model("Bert")
    texts = ["", *make_texts()]
    expected = compute_unbatched_activations(model, "encoder.layer.0.output", texts[1:], prefix=())
    assert np.allclose(capture_tokens((model, make_tokenizer()), "encoder", texts), expected, atol=1e-4)


def test_special_tokens_are_not_examples_and_unknown_words_are():
    tokenizer = transformers.BertTokenizer(vocab=VOCABULARY)
    layer = capture_layer(
        (make_model("Bert"), tokenizer), "encoder", ["A [MASK] runs [SEP] [UNK] zebra [PAD]"]
    )
    assert layer.probe.tokens[1] == ["A", "runs", "zebra"]
    assert layer.activations.example_count == 3


def test_tokens_keep_their_text_when_the_preprocessing_adds_a_prompt():
    tokenizer = make_tokenizer()

    def preprocess(texts):
        return tokenizer([f"the {text}" for text in texts], padding=True, return_tensors="pt")

    layer = capture_layer((make_model("GPT2"), preprocess), "ln_f", ["Dog sleeps", "Cat"])
    assert layer.probe.tokens[1] == ["the", "Dog", "sleeps", "the", "Cat"]


def test_any_tokenizer_with_a_decode_method_gives_tokens():
    backend = make_backend()

    def preprocess(texts):
        return {"input_ids": torch.tensor([[BOS_ID, *backend.encode(text).ids] for text in texts])}

    layer = capture_layer((make_model("GPT2"), preprocess), "ln_f", ["the dog", "a cat runs"])
    assert layer.probe.tokens[1] == ["the", "dog", "a", "cat", "runs"]


def test_ids_of_another_vocabulary_are_pooled_and_not_misnamed():
    tokenizer = make_tokenizer()

    def preprocess(texts):
        return 15 - tokenizer(texts, return_tensors="pt")["input_ids"]

    layer = capture_layer((make_model("GPT2"), preprocess), "ln_f", ["dog dog cat", "runs"])
    assert layer.probe.tokens is None and "maximum" in layer.probe.notes[0]


class FixedLength(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(11, 8)
        self.head = nn.Linear(80, 2)

    def forward(self, input_ids, **_inputs):
        return self.head(self.embedding(input_ids).flatten(1))


def test_network_that_requires_its_padding_keeps_it():
    tokenizer = make_tokenizer(padding_side="left")
    network = FixedLength()
    texts = make_texts()

    def preprocess(texts):
        return tokenizer(texts, padding="max_length", max_length=10, return_tensors="pt")

    expected = network(**preprocess(texts)).detach()
    assert np.allclose(capture_tokens((network, preprocess), "head", texts), expected, atol=1e-5)
    assert capture_layer((network, preprocess), "embedding", texts).probe.tokens[1] == " ".join(texts).split()


class StepsFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(11, 8)
        self.flattened = nn.Identity()
        self.pairs = nn.Identity()

    def forward(self, input_ids, **_inputs):
        steps = self.embedding(input_ids.T)
        self.pairs(steps.transpose(0, 1) @ steps.permute(1, 2, 0))
        return self.flattened(steps.flatten(0, 1))


@pytest.mark.parametrize(
    ("model", "layer", "unit_count", "prefix"),
    [
        (make_model("OPT", ffn_dim=6, word_embed_proj_dim=8), "decoder.layers.0.activation_fn", 6, [BOS_ID]),
        (make_model("Qwen3", num_key_value_heads=2, head_dim=6), "layers.0.self_attn.q_norm", 12, [BOS_ID]),
        (StepsFirst(), "flattened", 8, []),
        (StepsFirst(), "embedding", 8, []),
    ],
    ids=["opt", "qwen3", "flattened_steps_first", "steps_first"],
)
def test_flattened_and_per_head_layers_give_tokens(model, layer, unit_count, prefix):
    network = (model, make_tokenizer())
    texts = make_texts()
    expected = compute_unbatched_activations(model, layer, texts, prefix, unit_count=unit_count)
    assert np.allclose(capture_tokens(network, layer, texts), expected, atol=1e-4)
    job = Explainer(network=network, layer=layer, **OFFLINE).fit(texts)
    with job.editor(job.rows[-2:-1]).off():
        edited = compute_unbatched_activations(model, layer, texts, prefix, unit_count=unit_count)
    expected[:, -2] = 0
    assert np.allclose(edited, expected)


def test_attention_weights_raise_error_that_names_the_layer():
    with pytest.raises(InputError, match="layer pairs cannot be studied: two of its axes"):
        capture_layer((StepsFirst(), make_tokenizer()), "pairs", make_texts())


def test_class_scores_are_in_row_order_and_a_classifier_gets_no_bos_token():
    config = make_model("GPT2", pad_token_id=0).config
    model = transformers.GPT2ForSequenceClassification(config).eval()
    tokenizer = make_tokenizer(padding_side="left")
    texts = make_texts()
    expected = torch.cat([model(**tokenizer([text], return_tensors="pt")).logits for text in texts])
    network = Network(model, tokenizer)
    assert torch.allclose(
        compute_class_scores(network, TextBatchSource(network, [texts])), expected, atol=1e-4
    )


def test_planted_word_units_are_explained():
    tokenizer = transformers.BertTokenizer(vocab=VOCABULARY)
    network = make_model("Bert")
    network.embeddings.word_embeddings.weight.data = torch.eye(11)[:, 3:]
    job = Explainer(network=(network, tokenizer), layer="embeddings.word_embeddings", **OFFLINE)
    rows = job.fit([f"{text} [MASK]" for text in make_texts(90)]).rows
    assert [row["formula"] for row in rows] == [None, None, *WORDS]
    assert all("[dog]" in example.lower() for example in rows[2]["examples"])


class TextConvolution(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(11, 8)
        self.convolution = nn.Conv1d(8, 6, 5)

    def forward(self, input_ids, **_inputs):
        return self.convolution(self.embedding(input_ids).mT).amax(2)


@pytest.mark.parametrize("padding", [None, "longest", "max_length"])
def test_texts_shorter_than_a_kernel_are_padded_and_the_others_are_not(padding):
    tokenizer = make_tokenizer()
    model = TextConvolution()
    texts = ["", *make_texts()]

    def preprocess(texts):
        return tokenizer(texts, padding=padding, max_length=8, truncation=True, return_tensors="pt")

    rows = [tokenizer(text)["input_ids"] for text in texts]
    padded_rows = [row if len(row) >= 5 else row + [0] * (8 - len(row)) for row in rows]
    expected = torch.cat([model(torch.tensor([row])) for row in padded_rows]).detach()
    network = (model, preprocess if padding else tokenizer)
    assert np.allclose(capture_tokens(network, "convolution", texts), expected, atol=1e-5)


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_is_excluded_even_if_its_id_is_a_word(side):
    backend = make_backend()
    texts = ["", *make_texts()]

    def preprocess(texts):
        rows = [torch.tensor(backend.encode(text).ids, dtype=torch.long) for text in texts]
        return nn.utils.rnn.pad_sequence(rows, True, VOCABULARY["dog"], side)

    layer = capture_layer((TextConvolution(), preprocess), "embedding", texts)
    assert layer.probe.tokens[1] == " ".join(texts).lower().split()


def test_blank_text_gets_class_scores():
    model = transformers.GPT2ForSequenceClassification(make_model("GPT2", pad_token_id=0).config)
    network = Network(model, make_tokenizer())
    scores = compute_class_scores(network, TextBatchSource(network, [["the dog", "", "a cat runs"]]))
    assert scores.shape == (3, 2) and scores.isfinite().all()


class PackedTagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(11, 8)
        self.lstm = nn.LSTM(8, 8)
        self.states = nn.Identity()

    def forward(self, input_ids, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(self.embedding(input_ids), lengths, True, False)
        states, _ = nn.utils.rnn.pad_packed_sequence(self.lstm(packed)[0], True, 0, input_ids.shape[1])
        return self.states(states)


@pytest.mark.parametrize("convert", [torch.Tensor.clone, torch.Tensor.tolist])
def test_network_that_takes_lengths_reads_every_token(convert):
    tokenizer = make_tokenizer()
    model = PackedTagger()
    texts = make_texts()

    def preprocess(texts):
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        return batch["input_ids"], convert(batch["attention_mask"].sum(1))

    expected = torch.cat([model(*preprocess([text]))[0] for text in texts]).detach()
    assert np.allclose(capture_tokens((model, preprocess), "states", texts), expected, atol=1e-5)


def test_bos_token_does_not_truncate_text_beyond_max_length():
    tokenizer = make_tokenizer()
    texts = ["the dog runs " * MAX_LENGTH]
    model = make_model("Llama", intermediate_size=8)
    layer = capture_layer((model, lambda texts: tokenizer(texts, return_tensors="pt")), "norm", texts)
    assert layer.probe.tokens[1] == texts[0].split()


def test_network_without_a_length_limit_gives_tokens():
    config = transformers.XLNetConfig(vocab_size=11, d_model=8, n_layer=1, n_head=2, d_inner=8)
    layer = capture_layer((transformers.XLNetModel(config), make_tokenizer()), "layer.0.ff", make_texts())
    assert layer.probe.tokens[1] == " ".join(make_texts()).split()


@pytest.mark.parametrize("texts", [WORDS, ["a"], [""] * 70 + make_texts()], ids=["words", "letter", "blanks"])
def test_short_or_blank_first_rows_change_no_activations(texts):
    model = make_model("GPT2")
    actual = capture_tokens((model, make_tokenizer()), "ln_f", texts)
    assert np.allclose(actual, compute_unbatched_activations(model, "ln_f", texts), atol=1e-4)
