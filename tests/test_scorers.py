"""The scorers, their training, and the search's cached evaluation of them."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from miniatures import QUICK_PAPER_CONFIG, create_surface
from torch.nn import functional
from torch.nn.functional import normalize

import coevoad
from coevoad.datasets.augmentation import augment_sample
from coevoad.datasets.synthetic.generator import DEFECT_TYPES, generate_object_image, generate_sheet_image
from coevoad.encoders.features import Features
from coevoad.model.serialization import read_model, serialize_model
from coevoad.preprocessing.edges import EdgeConfig
from coevoad.rules.rule import CONTROL_PAIR, FIXED_PAIR, PromptPair
from coevoad.rules.vocabulary import DEFECT_WORDS
from coevoad.scorers.prompt_bank import PromptBankConfig
from coevoad.seeding import create_rng
from coevoad.training.fitness import SourceFitnessEvaluator
from coevoad.training.losses import compute_diversity_loss, compute_segmentation_loss
from coevoad.training.prompt_bank import PromptBankTrainer
from coevoad.training.source import SourceDataset


def run_reference_forward(scorer, layers, embedding, normal, abnormal, map_size):
    """Return the score and the map of one image under one pair, computed as the paper writes it."""
    maps, scores, fusion = [], [], scorer.fusion
    if scorer.phase == 2:
        fused_tokens = fusion.layer_projection(torch.cat(layers, 1))
        pooled_token = (fusion.attention(fused_tokens).softmax(0) * fused_tokens).sum(0)
        embedding = fusion.output_projection(embedding + fusion.patch_projection(pooled_token))
    for prompts in zip(normalize(normal), normalize(abnormal), strict=True):
        for tokens, projection in zip(layers, scorer.projections, strict=True):
            patches, logits = normalize(projection(tokens)), []
            for prompt in prompts:
                heads = zip(patches.chunk(4, 1), scorer.query(prompt).chunk(4), strict=True)
                attended = torch.cat([(keys @ query / len(query) ** 0.5).softmax(0) @ keys for keys, query in heads])
                patch_logits = scorer.pixel_temperature.exp() * patches @ normalize(prompt + attended, dim=0)
                grid = patch_logits.view(1, 1, -1, int(len(patches) ** 0.5))
                logits.append(functional.interpolate(grid, map_size, mode="bilinear", align_corners=True)[0, 0])
            maps.append(torch.stack(logits).softmax(0)[1])
        similarities = normalize(scorer.classifier(torch.stack(prompts))) @ normalize(embedding, dim=0)
        scores.append((scorer.image_temperature.exp() * similarities).softmax(0)[1])
    return torch.stack(scores).mean(), torch.stack(maps).mean(0)


@pytest.mark.parametrize("phase", [1, 2])
@torch.no_grad()
def test_separable_logits_match_reference_forward_pass(phase):
    torch.manual_seed(phase)
    config = PromptBankConfig(map_size=32, layer_count=4, patch_dim=20, token_dim=8, projection_dim=16, phase=phase)
    scorer = config.create_scorer()
    scorer.fusion.attention.weight *= 100
    layers, embeddings, prompts = torch.randn(4, 2, 25, 20), 0.1 * torch.randn(2, 16), torch.randn(2, 3, 16)
    pixels = torch.zeros(2, 32, 32, 3, dtype=torch.uint8)
    outputs = scorer.encode_views(Features(list(layers), embeddings), pixels, EdgeConfig())
    normal, abnormal = (scorer.apply_prompt(outputs, prompt) for prompt in prompts)
    scores = scorer.compute_image_scores(
        scorer.pool_patches(outputs, None), abnormal.image_logits - normal.image_logits
    )
    maps, _ = scorer.compute_raw_maps(abnormal.pixel_logits - normal.pixel_logits, None, 32)
    for index in range(2):
        expected_score, expected_map = run_reference_forward(
            scorer, list(layers[:, index]), embeddings[index], *prompts, 32
        )
        assert torch.allclose(scores[index], expected_score, atol=1e-5)
        assert torch.allclose(maps[index, 0], expected_map, atol=1e-5)


def test_prompt_bank_parameter_count_matches_paper():
    config = PromptBankConfig(map_size=518, layer_count=4, patch_dim=1024, token_dim=768, projection_dim=768)
    assert sum(parameter.numel() for parameter in config.create_scorer().parameters()) == 7_444_227


@pytest.mark.parametrize("fixture", ["tiny", "tiny_paper"])
def test_fitness_evaluator_scores_match_predictor(request, source, fixture):
    model = read_model(request.getfixturevalue(fixture))
    settings = model.config.search.replace_fields(map_side=model.scorer.map_size, precision="fp32")
    evaluator = SourceFitnessEvaluator(model, SourceDataset(source), settings)
    if fixture == "tiny":  # The search uses the head that was not trained on the category.
        heads, head_index = model.scorer_weights["heads"], model.config.scorer.held_out_categories.index("plate") + 1
        model = replace(model, scorer_weights=model.scorer_weights | {"heads": heads[[head_index] * len(heads)]})
    predictor = coevoad.load(model, precision="fp32").predictor
    encoded_images = [predictor.encode_image(sample.load()[0]) for sample in evaluator.samples["plate"][:3]]
    for pair in (CONTROL_PAIR, FIXED_PAIR, PromptPair.from_rules(CONTROL_PAIR.normal, FIXED_PAIR.abnormal)):
        scored = evaluator.score_category(pair, "plate", 3)
        for encoded_image, score, anomaly_map in zip(encoded_images, scored.scores, scored.anomaly_maps, strict=True):
            expected = predictor.predict_image(encoded_image, pair, "plate")
            assert score == pytest.approx(expected.score, abs=1e-4)
            assert np.abs(anomaly_map - expected.anomaly_map).max() < 1e-4


def test_evicted_outputs_are_recomputed_with_same_scores(tiny, source, monkeypatch):
    monkeypatch.setattr("coevoad.training.encoded_source._MAX_CACHED_BYTES", 0)
    model = read_model(tiny)
    evaluator = SourceFitnessEvaluator(model, SourceDataset(source), model.config.search)
    before, _, after = (evaluator.score_category(FIXED_PAIR, category) for category in ("plate", "tile", "plate"))
    assert np.array_equal(before.scores, after.scores)
    assert np.array_equal(before.anomaly_maps, after.anomaly_maps)


def test_cross_category_auroc_is_defined_for_every_category_and_depends_on_rule(tiny_paper, source):
    model = read_model(tiny_paper)
    evaluator = SourceFitnessEvaluator(model, SourceDataset(source), model.config.search)
    pairs = [PromptPair.from_rules("{name}", f"{words[0]} {{name}}") for words in DEFECT_WORDS.values()]
    aurocs = [tuple(evaluator.evaluate_cross_category(pair, name) for name in evaluator.categories) for pair in pairs]
    assert None not in aurocs[0]
    assert len(set(aurocs)) > 1


def test_paper_preset_trains_on_siglip_and_enters_second_phase(source, backbones, monkeypatch):
    validation_aps = iter([(0.5, 0), (0.4, 0), (0, 0.6), (0, 0.5), (0, 0)])
    monkeypatch.setattr(PromptBankTrainer, "_validate_scorer", lambda *_, **__: next(validation_aps))
    config = {"train": QUICK_PAPER_CONFIG["train"] | {"patience": 1, "epochs": 9, "mosaic_rate": 0.5}}
    model = coevoad.train(source, preset="paper", backbone=backbones["siglip"], config=config)
    assert (model.config.scorer.phase, next(validation_aps, None)) == (2, None)


def test_losses_match_closed_form_values():
    gt_masks, expected_loss = torch.tensor([1.0, 0, 0, 0]).view(1, 1, 2, 2), 4 * (2 * 0.25 * np.log(2) + 1 - 1 / 3)
    assert compute_segmentation_loss(torch.zeros(1, 4, 2, 2), gt_masks) == pytest.approx(expected_loss, abs=1e-4)
    prompts = torch.ones(2, 3, 8)
    assert compute_diversity_loss(prompts, prompts) == pytest.approx(2 * 6 / 9 + 0.5 * 0.7)


def test_int8_spared_blocks_have_no_activation_ranges(source, backbones):
    config = {"train": {"precision": "fp32", "drawn": 2, "painted": 0, "int8_images": 2, "int8_spared_blocks": 2}}
    names = [backbones["siglip"], backbones["dinov2"]]
    model = coevoad.train(source / "plate", preset="fast", backbone=names, config=config)
    blocks = {(int(key.split(".")[1]), int(key.split(".")[3])) for key in model.int8_ranges}
    assert blocks == {(0, 0), (0, 1), (0, 2), (0, 3), (1, 2), (1, 3)}


@pytest.mark.parametrize("seed", range(8))
def test_synthetic_anomaly_matches_its_mask(seed):
    generate_image = generate_sheet_image if seed % 2 else generate_object_image
    (normal, normal_mask), (anomalous, gt_mask) = (generate_image(create_rng(seed), 160, count) for count in (0, 2))
    difference = np.abs(normal.astype(int) - anomalous).max(2)
    assert not normal_mask.any()
    assert 0 < gt_mask.max() <= len(DEFECT_TYPES) == len(DEFECT_WORDS)
    assert difference[gt_mask > 0].mean() > 5 * difference[gt_mask == 0].mean()


def test_augmentation_preserves_defect():
    image, gt_mask = create_surface(0, 90, 60), np.zeros((60, 90), bool)
    gt_mask[:3, :3] = True
    assert all(augment_sample(create_rng(seed), image, gt_mask)[1].any() for seed in range(60))


def test_evolve_is_deterministic_for_seed(trained, tiny, source):
    config = {"search": json.loads((tiny / "model.json").read_text())["search"]}
    same_seed, other_seed = (coevoad.evolve(source, trained, seed=seed, config=config) for seed in (111, 112))
    assert serialize_model(same_seed) == serialize_model(read_model(tiny))
    assert other_seed.history != same_seed.history
