"""`train` and `evolve` keep each operation's tensors on one device, and return models that are on the CPU."""

import pytest
import torch
from miniatures import QUICK_CONFIG, QUICK_PAPER_CONFIG, write_category
from simulated_gpu import SimulatedGpu, is_on_gpu

import coevoad
from coevoad.training.checkpoint import Checkpoint
from coevoad.training.prompt_bank import PromptBankTrainer

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="all other tests already run on the real GPU")


@pytest.fixture(scope="module")
def small_source(tmp_path_factory):
    directory = tmp_path_factory.mktemp("small_source")
    for seed, name in enumerate(("plate", "tile")):
        write_category(directory / name, 100 * seed, normal_count=2, anomalous_count=2, reference_count=0)
    return directory


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    monkeypatch.setenv("COEVOAD_DEVICE", "cuda")
    monkeypatch.setenv("COEVOAD_CACHE", str(tmp_path / "cache"))
    with SimulatedGpu() as simulated_gpu:
        yield simulated_gpu


def assert_evolves_on_gpu(gpu, source, model):
    training_operation_count = gpu.operation_count
    evolved_model = coevoad.evolve(source, model, config={"search": QUICK_CONFIG["search"] | {"generations": 0}})
    assert 0 < training_operation_count < gpu.operation_count
    assert set(evolved_model.rules.parts) == {"plate", "tile"}
    assert not any(map(is_on_gpu, [*model.to_tensors().values(), *evolved_model.to_tensors().values()]))


def test_simulated_gpu_rejects_device_mismatch(gpu):
    on_cpu, on_gpu = torch.ones(2), 2 * torch.ones(2, device="cuda")
    assert (on_gpu + on_cpu.to(on_gpu.device)).cpu().numpy().tolist() == [3, 3]
    with pytest.raises(RuntimeError, match="same device"):
        on_gpu + on_cpu
    with pytest.raises(RuntimeError, match="same device"):
        torch.nn.Linear(2, 2).to("cuda")(on_cpu)
    with pytest.raises(TypeError, match="NumPy"):
        on_gpu.numpy()


def test_linear_probe_trains_and_evolves_on_gpu(small_source, backbones, gpu):
    config = {"precision": "fp32", "drawn": 2, "painted": 1, "int8_images": 1, "int8_spared_blocks": 0}
    names = [backbones["siglip"], backbones["dinov2"]]
    assert_evolves_on_gpu(gpu, small_source, coevoad.train(small_source, preset="fast", backbone=names, config=config))


def test_prompt_bank_trains_resumes_and_evolves_on_gpu(small_source, backbones, gpu, tmp_path, monkeypatch):
    config = {"train": QUICK_PAPER_CONFIG["train"] | {"epochs": 3, "patience": 1, "cached_views": None}}
    options = {"out": tmp_path / "model", "preset": "paper", "backbone": backbones["clip"], "config": config}
    validate_scorer, write_step = PromptBankTrainer._validate_scorer, Checkpoint.write_step
    validation_aps = iter([(0.5, 0), (0.4, 0), (0, 0.6), (0, 0)])  # These make the third epoch train phase 2.

    def validate_with_fixed_result(*arguments, **keywords):
        validate_scorer(*arguments, **keywords)
        return next(validation_aps)

    def write_step_and_interrupt(*arguments):
        write_step(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(PromptBankTrainer, "_validate_scorer", validate_with_fixed_result)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpoint, "write_step", write_step_and_interrupt)
        coevoad.train(small_source, **options)
    model = coevoad.train(small_source, **options)
    assert model.config.scorer.phase == 2
    assert_evolves_on_gpu(gpu, small_source, model)
