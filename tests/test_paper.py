"""The paper preset follows the paper's protocol."""

import numpy as np
import pytest
import torch
from miniatures import QUICK_CONFIG, create_mask, create_surface, write_category
from PIL import Image
from torch.nn import functional

import coevoad
from coevoad.encoders.vision import ImageEncoder
from coevoad.model.serialization import read_model
from coevoad.preprocessing.resize import resize_images
from coevoad.rules.routing import PAPER_STEPS, PromptRegistry
from coevoad.rules.rule import CONTROL_PAIR, PromptPair
from coevoad.training.fitness import SourceFitnessEvaluator
from coevoad.training.source import SourceDataset


@pytest.mark.parametrize("size", [(1500, 1000), (900, 100)])
def test_image_is_resized_once_unless_tiling_is_requested(tiny_paper, size):
    detector, image = coevoad.load(tiny_paper), create_surface(0, *size, (10, 10, 60, 60))
    resized = resize_images(torch.tensor(image)[None], detector.model.config.imaging.view_size)[0].numpy()
    assert detector.detect(image).score == detector.detect(resized).score
    assert coevoad.load(tiny_paper, tile=800).predictor.encode_image(image).grid.tiles


def test_categories_with_same_class_name_keep_separate_winners(trained, tmp_path):
    for seed, name in enumerate(("Woven_001", "Woven_068", "Mesh_114")):
        write_category(tmp_path / name, 100 * seed, normal_count=2, anomalous_count=2, reference_count=0)
    registry = coevoad.evolve(tmp_path, trained, config=QUICK_CONFIG).rules
    assert {category: registry.get_class_name(category) for category in registry.parts} == {
        "Mesh 114": "mesh",
        "Woven 001": "woven",
        "Woven 068": "woven",
    }


def test_categories_with_same_class_name_are_donors_and_are_held_out_together():
    first = PromptPair.from_rules("good {name}", "bent {name}")
    second = PromptPair.from_rules("clean {name}", "torn {name}")
    pairs = {"pcb1": first, "pcb2": second, "pcb3": second}
    registry = PromptRegistry(transfer=PAPER_STEPS, parts=pairs, nouns=dict.fromkeys(pairs, "board"))

    def embed_orthogonally(prompts):
        return np.eye(len(prompts))

    routes = [registry.select_route(name, embed_orthogonally) for name in ("pcb2", "board", "nut")]
    assert [route.pair for route in routes] == [second, first, second]
    assert registry.exclude_class_name("board").parts == {}


def test_masks_are_resized_as_in_paper(tiny_paper, tmp_path):
    model = read_model(tiny_paper)
    directory = write_category(tmp_path / "plate", 0, normal_count=1, anomalous_count=1, reference_count=0)
    gt_mask = create_mask((301, 200, 555, 777), 1000, 1000) | create_mask((0, 900, 1000, 901), 1000, 1000)
    Image.fromarray(create_surface(0, 1000, 1000)).save(directory / "test/spot/0.png")
    Image.fromarray(gt_mask).save(directory / "ground_truth/spot/0_mask.png")
    settings = model.config.search.replace_fields(map_side=256)
    evaluator = SourceFitnessEvaluator(model, SourceDataset(directory), settings)
    view_size, mask_batch = model.config.imaging.view_size, torch.tensor(gt_mask / 255)[None, None]
    expected_input_mask = functional.interpolate(mask_batch, view_size, mode="bilinear", antialias=True) > 0.5
    expected_search_mask = functional.interpolate(expected_input_mask.float(), 256)
    assert np.array_equal(evaluator.samples["plate"][1].load()[1] > 0, expected_input_mask[0, 0])
    assert np.array_equal(evaluator.score_category(CONTROL_PAIR, "plate").gt_masks[1], expected_search_mask[0, 0])


def test_cached_features_keep_fp32_precision(tiny_paper, source):
    model = read_model(tiny_paper)
    evaluator = SourceFitnessEvaluator(model, SourceDataset(source), model.config.search)
    image, _ = evaluator.samples["plate"][0].load()
    pixels = torch.tensor(image)[None]
    evaluator.extractor.extract_features(pixels)
    assert (model.config.provenance.training["precision"], evaluator.extractor.is_cached(image)) == ("fp32", True)
    expected, *_ = ImageEncoder(model.config.encoders[0])(pixels)
    assert torch.allclose(evaluator.extractor.extract_features(pixels).layers[0], expected, atol=1e-6, rtol=1e-6)
