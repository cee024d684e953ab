import pytest
import safetensors.torch
import timm
import torch
import transformers
from planted import OFFLINE, generate_images
from timm.models import save_for_hf

from groundling import Explainer, InputError, load

IMAGES = generate_images(12)


def save_timm_model(directory, class_count):
    torch.manual_seed(0)
    model = timm.create_model("test_resnet", num_classes=class_count, zero_init_last=False)
    save_for_hf(model, directory, safe_serialization=True)
    return directory


@pytest.mark.parametrize("class_count", [5, 0])
def test_export_loads_in_timm_with_the_edited_predictions(tmp_path, class_count):
    job = Explainer(
        network=save_timm_model(tmp_path / "model", class_count), layer="timm_model.act1", **OFFLINE
    )
    editor = job.fit(IMAGES).editor(job.rows[:8])
    pixels = editor.network.preprocess(images=IMAGES)["pixel_values"]
    original = timm.create_model(f"local-dir:{tmp_path / 'model'}", pretrained=True).eval()
    assert torch.allclose(editor.network.module(pixels).get("logits", original(pixels)), original(pixels))
    with editor.off():
        expected = editor.network.timm_model(pixels)
    assert expected.shape[1] == (class_count or original.num_features)
    assert not torch.allclose(expected, original(pixels), atol=1e-3)

    editor.export(tmp_path / "edited", IMAGES)
    editor.export(tmp_path / "edited.safetensors", IMAGES)
    original.load_state_dict(safetensors.torch.load_file(tmp_path / "edited.safetensors"))
    for model in (original, timm.create_model(f"local-dir:{tmp_path / 'edited'}", pretrained=True).eval()):
        assert torch.allclose(model(pixels), expected, atol=1e-4)


def test_model_saved_without_the_classifier_still_predicts(tmp_path):
    directory = save_timm_model(tmp_path / "model", 5)
    auto_classes = (transformers.AutoModel, transformers.AutoImageProcessor)
    headless = tuple(auto_class.from_pretrained(directory) for auto_class in auto_classes)
    job = Explainer(network=headless, layer="timm_model.act1", **OFFLINE).fit(IMAGES)
    job.save(tmp_path / "saved")
    loaded = load(tmp_path / "saved")
    loaded.network = directory
    assert loaded.predict(IMAGES) == job.predict(IMAGES)
    weights = safetensors.torch.load_file(directory / "model.safetensors")
    safetensors.torch.save_file(
        {name: 2 * value for name, value in weights.items()}, directory / "model.safetensors"
    )
    with pytest.raises(InputError, match="weights are not those"):
        loaded.predict(IMAGES)
