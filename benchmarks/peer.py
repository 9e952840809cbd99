"""The child process of `harness.AnomalibProcess`. It needs a Python that has anomalib, and uses pretrained weights.

peer.py AnomalyDINO NAME NORMAL_IMAGE...     at 448 px
peer.py PatchCore NAME NORMAL_IMAGE...       at its defaults: 256 px, wide_resnet50_2, a coreset ratio of 0.1
peer.py WinCLIP NAME [NORMAL_IMAGE...]       at 240 px, its only size
peer.py AUPRO MAPS.npz

Each line on standard input is a JSON list: the arguments of one call, or those above to load another model.
The process prints "done" after start-up and after each line.
"""

import ctypes
import json
import sys
from functools import partial
from unittest import mock

import numpy as np
import torch
from anomalib.data.utils import read_image
from anomalib.metrics.aupro import _AUPRO
from anomalib.models import AnomalyDINO, Patchcore, WinClip
from anomalib.models.image.winclip.torch_model import BACKBONE
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

WINCLIP_WEIGHTS = "timm/vit_base_patch16_plus_clip_240.laion400m_e31", "open_clip_model.safetensors"


def create_anomaly_dino(_, *normal_paths):
    model, transform = AnomalyDINO().model, AnomalyDINO.configure_pre_processor((448, 448)).transform
    for path in normal_paths:
        model.train()(transform(read_image(path, as_tensor=True))[None])
    model.fit()
    return partial(predict_image, model.eval(), transform)


def create_patchcore(_, *normal_paths):
    module, transform = Patchcore(), Patchcore.configure_pre_processor().transform
    for path in normal_paths:
        module.model.train()(transform(read_image(path, as_tensor=True))[None])
    module.fit()
    ctypes.CDLL(None).malloc_trim(0)  # Return the memory that sampling the coreset has freed.
    return partial(predict_image, module.model.eval(), transform)


def create_winclip(class_name, *normal_paths):
    import open_clip

    # Load the same weights from the hub, because the open_clip that anomalib pins would download a pickle from GitHub.
    clip, *transforms = open_clip.create_model_and_transforms(BACKBONE)
    clip.load_state_dict(load_file(hf_hub_download(*WINCLIP_WEIGHTS)))
    with mock.patch.object(open_clip, "create_model_and_transforms", return_value=(clip, *transforms)):
        model, transform = WinClip().model.eval(), WinClip.configure_pre_processor().transform
    normal_images = [transform(read_image(path, as_tensor=True)) for path in normal_paths]
    model.setup(class_name, torch.stack(normal_images) if normal_images else None)
    return partial(predict_image, model, transform)


def predict_image(model, transform, image_path, output_path=None):
    """Decode `image_path` and compute a full-size map. Save the score and the unresized map to `output_path`."""
    pixels = read_image(image_path, as_tensor=True)
    prediction = model(transform(pixels)[None])
    anomaly_map = prediction.anomaly_map.squeeze()
    torch.nn.functional.interpolate(anomaly_map[None, None], pixels.shape[1:], mode="bilinear")
    if output_path:
        np.savez(output_path, score=prediction.pred_score.item(), anomaly_map=anomaly_map.numpy())


def create_aupro(path):
    with np.load(path) as arrays:
        return partial(_AUPRO(), torch.from_numpy(arrays["maps"]), torch.from_numpy(arrays["masks"]).int())


FACTORIES = {
    "AnomalyDINO": create_anomaly_dino,
    "PatchCore": create_patchcore,
    "WinCLIP": create_winclip,
    "AUPRO": create_aupro,
}

torch.set_grad_enabled(False)
function = FACTORIES[sys.argv[1]](*sys.argv[2:]) if sys.argv[1:] else None
print("done", flush=True)
for arguments in map(json.loads, sys.stdin):
    if arguments and arguments[0] in FACTORIES:
        function = FACTORIES[arguments[0]](*arguments[1:])
    else:
        function(*arguments)
    print("done", flush=True)
