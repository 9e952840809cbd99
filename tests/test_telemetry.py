"""The libraries' usage reporting is off. No test here opens a connection or loads ONNX Runtime."""

import os
import re
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub.utils import build_hf_headers

import coevoad
from coevoad.encoders import hub

OPT_OUT_VARIABLES = ("HF_HUB_DISABLE_TELEMETRY", "DISABLE_TELEMETRY", "DO_NOT_TRACK", "ORT_DISABLE_TELEMETRY")


def test_importing_coevoad_disables_telemetry_before_libraries_load():
    code = (
        "import coevoad, os; from huggingface_hub import constants; "
        "print(constants.HF_HUB_DISABLE_TELEMETRY, os.environ.get('ORT_DISABLE_TELEMETRY'))"
    )
    environment = {name: value for name, value in os.environ.items() if name not in OPT_OUT_VARIABLES}
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert output.split() == ["True", "1"]


def test_download_sends_no_telemetry_if_hub_client_was_imported_first(monkeypatch):
    user_agents = []

    def record_user_agent(*_, **__):
        user_agents.append(build_hf_headers(token=False)["user-agent"])
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", False)
    monkeypatch.setattr("huggingface_hub.utils._headers.detect_agent", lambda: None)  # It downloads a registry.
    monkeypatch.setattr(huggingface_hub, "snapshot_download", record_user_agent)
    with pytest.raises(coevoad.CoevoadError, match="could not be fetched"):
        hub.pin_backbone("maker/tiny")
    assert ["torch/" in user_agent for user_agent in user_agents] == [False]


def test_manual_disables_onnx_runtime_telemetry_before_import():
    manual = (Path(__file__).parents[1] / "docs/deployment.md").read_text(encoding="utf-8")
    (example,) = (code for code in re.findall(r"```python\n(.*?)```", manual, re.DOTALL) if "onnxruntime" in code)
    assert 'os.environ["ORT_DISABLE_TELEMETRY"] = "1"' in example.partition("import onnxruntime")[0]
