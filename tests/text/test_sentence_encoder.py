import pickle
import shutil
import sys
import time

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tiny_models import save_bert, save_t5

import groundling
from groundling import InputError, Matcher
from groundling.core import model_store
from groundling.nn.pretrained import hash_model_directory, l2_normalize
from groundling.text.sentence_encoder import SentenceEncoder

TEXTS = ["turn on the lamp", "open it", "put the bowl on the plate " * 8]  # the last has over 128 tokens
ROWS = [{"text": text, "label": index} for index, text in enumerate(TEXTS[:2])]
NEW_ROWS = [{"text": "switch the light on"}, {"text": "open the drawer"}]


def save_encoder(directory, pooling="mean", is_t5=False, has_dense=False, prompt=None):
    base_directory = directory.with_name("base")
    base = save_t5(base_directory, transformers.T5EncoderModel) if is_t5 else save_bert(base_directory)
    layers = [modules.Transformer(str(base)), modules.Pooling(16, pooling, include_prompt=False)]
    layers += [modules.Dense(16, 6)] if has_dense else []
    prompts = {"prompts": {"query": prompt}, "default_prompt_name": "query"} if prompt else {}
    SentenceTransformer(modules=layers, device="cpu", **prompts).save(str(directory), create_model_card=False)
    return str(directory)


def compute_mean_pooled(directory, texts):
    """As Groundling 0.1.0 did for every encoder."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    model = transformers.AutoModel.from_pretrained(directory).requires_grad_(False)
    token_ids = tokenizer(texts, truncation=True, max_length=128).input_ids
    return l2_normalize(
        np.array([model(torch.tensor([row_ids]))[0][0].mean(0).numpy() for row_ids in token_ids])
    )


@pytest.mark.parametrize(
    "options",
    [{"pooling": "cls"}, {"has_dense": True}, {"prompt": "query: "}, {"is_t5": True, "has_dense": True}],
    ids=["cls", "dense", "prompt", "t5"],
)
def test_vectors_equal_those_of_sentence_transformers(tmp_path, options):
    directory = save_encoder(tmp_path / "encoder", **options)
    expected = SentenceTransformer(directory, local_files_only=True).encode(TEXTS, normalize_embeddings=True)
    assert SentenceEncoder(directory)(TEXTS) == pytest.approx(expected, abs=1e-5)


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """The hub cache's copy of `tmp_path / "encoder"`, with the id `owner/encoder`."""
    directory = tmp_path / "hub/models--owner--encoder/snapshots" / ("0" * 40)
    shutil.copytree(save_encoder(tmp_path / "encoder", pooling="cls"), directory)
    (references := directory.parents[1] / "refs").mkdir()
    (references / "main").write_text(directory.name)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    return directory


@pytest.mark.parametrize("status", [None, 503])
def test_cached_encoder_loads_without_retries_if_the_hub_is_down(tmp_path, snapshot, monkeypatch, status):
    http = sys.modules[type(huggingface_hub.get_session()).__module__.partition(".")[0]]

    def fail_request(*_):
        if status:
            return http.Response(status)
        raise http.ConnectError("unreachable")

    monkeypatch.setattr(http.HTTPTransport, "handle_request", fail_request)
    monkeypatch.setattr(time, "sleep", lambda _: pytest.fail("a request was retried"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    expected = SentenceEncoder(str(tmp_path / "encoder"))(TEXTS)
    assert SentenceEncoder("owner/encoder")(TEXTS) == pytest.approx(expected, abs=1e-5)
    assert not huggingface_hub.is_offline_mode()


def test_incomplete_download_raises_offline_instead_of_mean_pooling(tmp_path, snapshot, monkeypatch):
    revision = snapshot.name
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    expected = SentenceEncoder(str(tmp_path / "encoder"))(TEXTS)
    assert SentenceEncoder("owner/encoder", revision)(TEXTS) == pytest.approx(expected, abs=1e-5)
    (snapshot / "modules.json").unlink()
    with pytest.raises(InputError, match="the model cannot be loaded"):
        SentenceEncoder("owner/encoder", revision)(TEXTS)


def test_released_model_keeps_mean_pooling_until_it_is_fitted_again(tmp_path):
    directory = save_encoder(tmp_path / "encoder", pooling="cls")
    released = Matcher(encoder=directory)
    released._embeddings.encoder.mean_pooled = True
    embeddings = released.teach(ROWS)._embeddings.to_stored()
    state = {
        "known": released._examples,
        "trust": released._confidence_scale,
        "vectors": {"revision": None, "texts": embeddings["texts"]},
    }
    model = model_store.SavedModel(
        "match", released.saved_settings, state, {"vectors": embeddings["table"]}, format_version=1
    )
    model_store.save_model(model, tmp_path / "model")

    for _ in range(2):  # saving it again must not change its pooling
        loaded = groundling.load(tmp_path / "model")
        loaded.encoder = directory
        assert loaded.predict(NEW_ROWS) == released.predict(NEW_ROWS)
        loaded.save(tmp_path / "model")
    worker_encoder = pickle.loads(pickle.dumps(loaded._embeddings.encoder))
    mean_pooled = compute_mean_pooled(directory, TEXTS)
    assert worker_encoder(TEXTS) == pytest.approx(mean_pooled, abs=1e-4)

    cls_pooled = loaded.fit(ROWS)._embeddings.encoder(TEXTS)
    assert cls_pooled == pytest.approx(SentenceEncoder(directory)(TEXTS), abs=1e-5)
    assert np.abs(cls_pooled - mean_pooled).max() > 0.05


@pytest.mark.parametrize("other_encoder", ["other-weights", "words"])
def test_vectors_of_two_encoders_are_never_mixed(working_directory, other_encoder):
    matcher = Matcher(encoder=save_bert(working_directory / "encoder")).fit(ROWS)
    save_bert(working_directory / "other-weights", seed=1)
    matcher.encoder = other_encoder
    with pytest.raises(InputError, match="does not reproduce the model's saved vectors"):
        matcher.predict(NEW_ROWS)


def test_worker_rejects_changed_encoder_directory(working_directory):
    matcher = Matcher(encoder=save_bert(working_directory / "encoder")).fit(ROWS)
    expected = matcher.predict(NEW_ROWS[:1])
    worker_copy = pickle.loads(pickle.dumps(matcher))
    save_bert(working_directory / "encoder", seed=1)
    assert worker_copy.predict(NEW_ROWS[:1]) == expected
    with pytest.raises(InputError, match="does not reproduce the model's saved vectors"):
        worker_copy.predict(NEW_ROWS)


@pytest.mark.parametrize("name", ["chat_template.jinja", "modeling.py", "tokenizer.tiktoken"])
def test_directory_digest_covers_templates_code_and_file_names(tmp_path, name):
    digests = {hash_model_directory(tmp_path)}
    for content in "ab":
        (tmp_path / name).write_text(content)
        digests.add(hash_model_directory(tmp_path))
    (tmp_path / name).rename(tmp_path / f"old_{name}")
    assert len(digests | {hash_model_directory(tmp_path)}) == 4
