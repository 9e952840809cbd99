"""Compares the encoders with the transformers models, and loads corrupt or mismatched backbone files."""

import ast
import json
import re
import selectors
import shutil
import socket
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import torch
from miniatures import QUICK_CONFIG, TOKENIZER_WORDS, create_surface
from PIL import Image
from torch.nn.functional import normalize

import coevoad
from coevoad.encoders import architectures, hub
from coevoad.encoders.config import EncoderConfig
from coevoad.encoders.loading import import_transformers
from coevoad.encoders.quantization import Int8Linear, measure_activation_ranges, quantize_encoder
from coevoad.encoders.runtime import create_inference_function
from coevoad.encoders.text import CachedTextEncoder, TextEncoder
from coevoad.encoders.vision import ImageEncoder
from coevoad.onnx_export.int8 import OnnxInt8Linear
from coevoad.preprocessing.resize import resize_images
from coevoad.rules import vocabulary

PHOTO = create_surface(0, 330, 250, (40, 60, 120, 200))
# The repository and revision of each published preprocessor_config.json. CLIP's is the default of its processor class.
PUBLISHED_CHECKPOINTS = {
    "siglip": (hub.SIGLIP_2, hub.PINNED_BACKBONES[hub.SIGLIP_2].revision),
    "dinov2": (hub.DINOV2, hub.PINNED_BACKBONES[hub.DINOV2].revision),
    "dinov2_with_registers": ("facebook/dinov2-with-registers-small", "0d9846e56b43a21fa46d7f3f5070f0506a5795a9"),
}
MODEL_TYPES = sorted(path.stem for path in Path(architectures.__file__).parent.glob("[!_]*.py"))
UNIT_RANGES = torch.tensor([0, 1, 0.5])[:, None].expand(3, 64)


@pytest.fixture(autouse=True)
def bounded_hub_timeout(monkeypatch):
    """Tests that call transformers directly bypass the product's cap on a timeout from the environment."""
    timeout_seconds = min(huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT, 600)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", timeout_seconds)


def load_image_processor(model_type):
    transformers = import_transformers()
    if model_type == "clip":
        return transformers.CLIPImageProcessorPil()
    name, revision = PUBLISHED_CHECKPOINTS[model_type]
    if model_type == "siglip":
        return transformers.SiglipImageProcessorPil.from_pretrained(name, revision=revision)
    return transformers.BitImageProcessorPil.from_pretrained(name, revision=revision)


def assert_matches_transformers(model_type, backbone, image_size, phrase):
    directory, transformers = hub.locate_backbone(backbone), import_transformers()
    model = transformers.AutoModel.from_pretrained(directory).requires_grad_(False)
    has_text_encoder = model_type in ("clip", "siglip")
    encoder = ImageEncoder(EncoderConfig(backbone=backbone, size=image_size, layers=(2,), pooled=has_text_encoder))
    images = resize_images(torch.from_numpy(PHOTO)[None], image_size)
    patch_tokens, *embeddings = encoder(images)
    pixel_values = load_image_processor(model_type)(
        Image.fromarray(images[0].numpy()), do_resize=False, do_center_crop=False, return_tensors="pt"
    ).pixel_values
    if has_text_encoder:
        tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
        max_length = model.config.text_config.max_position_embeddings
        # SigLIP 2 was trained on lowercase text, and its tokenizer leaves the conversion to the caller.
        tokens = tokenizer([phrase.lower()], padding="max_length", max_length=max_length, return_tensors="pt")
        expected = model(tokens.input_ids, pixel_values, interpolate_pos_encoding=True, output_hidden_states=True)
        assert torch.allclose(normalize(CachedTextEncoder(backbone)([phrase])), expected.text_embeds, atol=1e-5)
        assert torch.allclose(normalize(embeddings[0]), expected.image_embeds, atol=1e-5)
        hidden_states, patch_size = expected.vision_model_output.hidden_states, model.config.vision_config.patch_size
    else:
        hidden_states = model(pixel_values, output_hidden_states=True).hidden_states
        patch_size = model.config.patch_size
    assert torch.allclose(patch_tokens, hidden_states[2][:, -((image_size // patch_size) ** 2) :], atol=1e-3)


def create_image_encoder(backbone):
    return ImageEncoder(EncoderConfig(backbone=backbone, size=224, layers=(4,)))


def create_all_ones_layer():
    layer = torch.nn.Linear(64, 32, bias=False).requires_grad_(False)
    layer.weight.fill_(1)
    return layer


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:40])


@pytest.mark.parametrize("image_size", [280, 448])
def test_resize_matches_bicubic_transformers_processor(image_size):
    # All encoders share one bicubic resize. Only SigLIP 2's published filter differs: it is bilinear.
    expected = load_image_processor("clip")(
        Image.fromarray(PHOTO),
        size={"height": image_size, "width": image_size},
        resample=Image.Resampling.BICUBIC,
        do_center_crop=False,
        do_rescale=False,
        do_normalize=False,
        return_tensors="pt",
    ).pixel_values
    actual = resize_images(torch.from_numpy(PHOTO)[None], image_size).permute(0, 3, 1, 2)
    errors = (actual.float() - expected.float()).abs()
    assert errors.max() <= 2  # Each of the two passes can round differently.
    assert errors.mean() < 0.05


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_architecture_matches_transformers_processor_and_model(backbones, model_type):
    assert_matches_transformers(model_type, hub.pin_backbone(backbones[model_type]), 280, "a photo of a plate")


@pytest.mark.parametrize("model_type", ["siglip", "dinov2"])
def test_pretrained_backbone_matches_transformers(model_type):
    backbone = hub.pin_backbone(PUBLISHED_CHECKPOINTS[model_type][0])
    assert_matches_transformers(model_type, backbone, 448, "A scratched Brake Disc")


def test_model_trains_and_detects_with_dinov2_with_registers(source, backbones):
    names = [backbones["siglip"], backbones["dinov2_with_registers"]]
    detector = coevoad.load(coevoad.train(source, preset="fast", backbone=names, config=QUICK_CONFIG))
    assert detector.detect(create_surface(defect_box=(10, 10, 40, 40))).score > detector.detect(create_surface()).score


@pytest.mark.parametrize("model_type", ["clip", "siglip"])
def test_prompt_embeddings_of_words_equal_those_words_in_phrase(backbones, model_type):
    encoder = TextEncoder(hub.pin_backbone(backbones[model_type]))
    token_ids = encoder.tokenizer.convert_tokens_to_ids(["a", "photo", "of"])
    prompt_embeddings = encoder.transformer.embeddings.token_embedding.weight[token_ids]
    actual, expected = encoder.encode_phrases(["a plate", "a photo of a plate"], [prompt_embeddings, None])
    assert torch.allclose(actual, expected, atol=1e-5)
    with pytest.raises(coevoad.CoevoadError, match="too long"):
        encoder.embed_tokens("a " * 80)


@pytest.mark.parametrize("has_vnni", [True, False])
def test_int8_encoder_has_small_relative_error(backbones, monkeypatch, has_vnni):
    monkeypatch.setattr("coevoad.encoders.quantization.has_vnni", lambda: has_vnni)
    encoder = create_image_encoder(hub.pin_backbone(backbones["siglip"]))
    batches = [torch.tensor(create_surface(seed, 224, 224, (20, 20, 90, 90)))[None] for seed in range(4)]
    (expected,) = encoder(batches[0])
    quantize_encoder(encoder, measure_activation_ranges(encoder, batches[1:]))
    assert 0 < (encoder(batches[0])[0] - expected).norm() / expected.norm() < 0.03


def test_int8_does_not_overflow_at_maximum_weights_and_inputs(monkeypatch):
    monkeypatch.setattr("coevoad.encoders.runtime.get_compute_dtype", lambda _: torch.float32)
    layer = Int8Linear(create_all_ones_layer(), UNIT_RANGES)
    layer.register_forward_hook(lambda _module, _inputs, output: [output])
    inputs = torch.ones(1, 16, 64)
    (outputs,) = create_inference_function(lambda: layer, inputs[0].numpy(), "all ones", "auto")(inputs)
    assert outputs.cpu().numpy() == pytest.approx(64, rel=0.01)


def test_exported_int8_weights_do_not_overflow_without_vnni(monkeypatch):
    monkeypatch.setattr("coevoad.encoders.quantization.has_vnni", lambda: True)
    weight = OnnxInt8Linear(create_all_ones_layer(), UNIT_RANGES).quantized_weight.int()
    assert 0 < 255 * (weight[::2] + weight[1::2]).abs().max() <= torch.iinfo(torch.int16).max


def test_weights_with_missing_keys_are_rejected(backbones, tmp_path):
    path = shutil.copytree(backbones["dinov2"], tmp_path / "partial") / "model.safetensors"
    weights = {key: value for key, value in safetensors.torch.load(path.read_bytes()).items() if ".3." not in key}
    safetensors.torch.save_file(weights, path, {"format": "pt"})
    with pytest.raises(coevoad.CoevoadError, match=r"partial can't be loaded: its weights lack encoder\.layer\.3"):
        create_image_encoder(hub.pin_backbone(str(tmp_path / "partial")))


def test_different_weights_under_pinned_name_are_rejected(backbones, tmp_path, monkeypatch):
    shutil.copytree(backbones["dinov2"], tmp_path / "dinov2-small")
    monkeypatch.setenv("COEVOAD_BACKBONES", str(tmp_path))
    with pytest.raises(coevoad.CoevoadError, match="it needs facebook/dinov2-small at revision"):
        create_image_encoder(hub.pin_backbone(hub.DINOV2))


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json"])
@pytest.mark.parametrize("corrupt_file", [Path.unlink, truncate_file])
@pytest.mark.parametrize("is_online", [True, False])
def test_corrupt_download_is_repeated_or_reported(backbones, tmp_path, monkeypatch, name, corrupt_file, is_online):
    def download_snapshot(*_, local_files_only=False, force_download=False, **__):
        if not local_files_only and not is_online:
            raise ConnectionError
        for path in () if local_files_only else Path(backbones["siglip"]).iterdir():
            if force_download or not (tmp_path / path.name).exists():
                shutil.copy(path, tmp_path)
        return tmp_path

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download_snapshot)
    shutil.copytree(backbones["siglip"], tmp_path, dirs_exist_ok=True)
    corrupt_file(tmp_path / name)
    local_backbone = hub.pin_backbone(backbones["siglip"])
    hub_backbone = local_backbone.replace_fields(name="maker/tiny", revision="0" * 40)
    if is_online:
        expected = TextEncoder(local_backbone).encode_phrases(["a plate"], [None])
        assert np.array_equal(TextEncoder(hub_backbone).encode_phrases(["a plate"], [None]), expected)
    else:
        with pytest.raises(coevoad.CoevoadError, match="maker/tiny is needed"):
            TextEncoder(hub_backbone)


def test_changed_activation_is_rejected(tiny_paper, backbones, tmp_path, monkeypatch):
    path = shutil.copytree(backbones["clip"], tmp_path / Path(backbones["clip"]).name) / "config.json"
    config = json.loads(path.read_text())
    config["vision_config"]["hidden_act"] = "gelu"
    path.write_text(json.dumps(config))
    monkeypatch.setenv("COEVOAD_BACKBONES", str(tmp_path))
    with pytest.raises(coevoad.CoevoadError, match="activation quick_gelu"):
        coevoad.load(tiny_paper, precision="fp32").detect(create_surface())


def test_huge_hub_timeout_is_capped_to_valid_socket_timeout(backbones, monkeypatch):
    def download_snapshot(*_, **__):
        client, server = socket.socketpair()
        with client, server, selectors.DefaultSelector() as selector:
            selector.register(client, selectors.EVENT_WRITE)
            selector.select(huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT)
        return backbones["siglip"]

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download_snapshot)
    assert hub.pin_backbone("maker/tiny").weights == hub.pin_backbone(backbones["siglip"]).weights


def test_tiny_tokenizer_has_every_prompt_word():
    module = ast.parse(Path(vocabulary.__file__).read_text(encoding="utf-8"))
    assignments = [node for node in module.body if isinstance(node, ast.Assign | ast.AnnAssign)]
    constants = [node.value for statement in assignments for node in ast.walk(statement) if type(node) is ast.Constant]
    prompt_words = set(re.findall(r"[a-z]+", " ".join(value for value in constants if isinstance(value, str))))
    assert "scratch" in prompt_words
    assert not prompt_words - set(TOKENIZER_WORDS), "add these words to tests/tokenizer_words.txt"
