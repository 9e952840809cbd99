"""The route /detect, request validation and the `serve` command."""

import asyncio
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from fastapi.testclient import TestClient
from miniatures import create_surface, save_image
from stations import encode_image, find_free_port, wait_until

from coevoad.server.app import create_app
from coevoad.server.request_validation import RequestLimits
from coevoad.server.schemas import EXAMPLE_RESPONSE, Detection


def create_upload():
    return {"file": ("part.png", encode_image(create_surface()))}


def create_client(detector, **limits):
    return TestClient(create_app(detector, RequestLimits(**limits)), "http://localhost:8000")


def test_server_returns_overlay_health_metrics_and_docs(detector):
    http = create_client(detector)
    assert (
        http.post("/detect", files=create_upload(), data={"overlay": "true"})
        .json()["overlay"]
        .startswith("data:image/jpeg")
    )
    assert http.get("/health").json()["status"] == "ok"
    assert 'coevoad_responses_total{status="200"} 2.0' in http.get("/metrics").text
    assert all(text in http.get("/docs").text for text in ("POST /detect", "curl -F", "<td>file</td><td>file</td>"))
    assert Detection.model_validate(EXAMPLE_RESPONSE).verdict == "fail"
    assert "/detect" in http.get("/openapi.json").json()["paths"]


@pytest.mark.parametrize(
    ("headers", "expected_status"),
    [
        ({}, 200),
        ({"Origin": "http://localhost:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Origin": "http://example.test"}, 403),
        ({"Origin": "http://localhost:9"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "example.test", "Origin": "http://example.test"}, 403),
    ],
)
def test_foreign_origins_and_hosts_are_rejected(detector, headers, expected_status):
    assert (
        create_client(detector).post("/detect", files=create_upload(), headers=headers).status_code == expected_status
    )


def test_non_loopback_host_requires_the_token(detector):
    http = create_client(detector, host="0.0.0.0", token="secret")
    responses = [
        http.post("/detect", files=create_upload(), headers={"Authorization": f"Bearer {token}"})
        for token in ("wrong", "secret")
    ]
    assert [response.status_code for response in responses] == [401, 200]
    assert [http.get(path).status_code for path in ("/health", "/metrics")] == [200, 401]


def test_large_uploads_are_rejected_with_or_without_content_length(detector):
    http = create_client(detector, max_upload_bytes=1000)
    chunks = iter([b'--x\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n', b"0" * 2000])
    assert http.post("/detect", files=create_upload()).status_code == 413
    assert (
        http.post("/detect", content=chunks, headers={"Content-Type": "multipart/form-data; boundary=x"}).status_code
        == 413
    )


def test_a_request_cannot_name_a_file_on_the_server(detector, tmp_path):
    path, http = str(save_image(tmp_path / "private.png", create_surface())), create_client(detector)
    assert http.post("/detect", data={"file": path}).status_code == 422
    assert http.post("/detect", files={"file": (path, b"")}).status_code == 422
    assert http.get("/page/images/..%2Fproject.sqlite/full").status_code in (404, 422)
    assert http.get("/static/..%2Fapp.py").status_code == 404


@pytest.mark.parametrize("second_field", ["file", "another"])
@pytest.mark.parametrize("path", ["/detect", "/page/teach/examples"])
def test_two_files_in_one_request_are_rejected(detector, path, second_field):
    response = create_client(detector).post(
        path, files=[("file", create_upload()["file"]), (second_field, create_upload()["file"])]
    )
    assert (response.status_code, "holds 2 files" in response.json()["error"]) == (422, True)


def test_detect_works_if_the_default_project_cannot_be_created(detector, tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setattr("platformdirs.user_data_path", lambda name: tmp_path / "file")
    assert create_client(detector).post("/detect", files=create_upload()).status_code == 200
    assert "no project to work in" in caplog.text


def test_serve_command_returns_the_result_of_detect(tiny, detector, tmp_path):
    port = find_free_port()
    command = [sys.executable, "-m", "coevoad", "serve", "--model", tiny, "--port", str(port), "--token", "secret"]
    path = save_image(tmp_path / "part.png", create_surface(defect_box=(9, 9, 40, 40)))
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert any(f"Serving on http://127.0.0.1:{port}" in line for line in server.stderr)
            transport = httpx.HTTPTransport(retries=6)
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", transport=transport, timeout=60) as http:
                assert http.post("/detect", files=create_upload()).status_code == 401
                assert "<title>coevoad" in http.get("/").text
                http.headers["Authorization"] = "Bearer secret"
                row = http.post("/detect", files={"file": ("part.png", path.read_bytes())}).json()
            assert row == {"path": "part.png"} | detector.detect(path).to_dict()
        finally:
            server.terminate()
            server.wait(30)


def test_full_queue_returns_503(detector, monkeypatch):
    release, detect = threading.Event(), detector.detect
    monkeypatch.setattr(detector, "detect", lambda *arguments: release.wait(30) and detect(*arguments))
    with create_client(detector, max_queue_size=2) as http, ThreadPoolExecutor(5) as pool:
        responses = [pool.submit(http.post, "/detect", files=create_upload()) for _ in range(5)]
        wait_until(lambda: sum(response.done() for response in responses) >= 3, 20)
        assert http.get("/health").status_code == 200
        release.set()
        assert sorted(response.result().status_code for response in responses) == [200, 200, 503, 503, 503]
        assert http.post("/detect", files=create_upload()).status_code == 200


def test_stalled_upload_times_out_and_frees_its_queue_slot(detector, monkeypatch):
    async def generate_stalled_body():
        yield b"--x\r\n"
        await asyncio.sleep(30)

    async def get_status_codes():
        transport = httpx.ASGITransport(create_app(detector, RequestLimits(max_queue_size=1)))
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as http:
            stalled_response = await http.post(
                "/detect", content=generate_stalled_body(), headers={"Content-Type": "multipart/form-data; boundary=x"}
            )
            return stalled_response.status_code, (await http.post("/detect", files=create_upload())).status_code

    monkeypatch.setattr("coevoad.server.request_validation._UPLOAD_TIMEOUT_SECONDS", 0.2)
    assert asyncio.run(get_status_codes()) == (408, 200)


@pytest.mark.parametrize(
    ("token", "headers", "expected_status"),
    [
        ("secret", {"Authorization": "Bearer secret"}, 200),
        ("secret", {"Authorization": "Bearer secret", "Origin": "https://station.test"}, 200),
        (
            "secret",
            {"Authorization": "Bearer secret", "Origin": "https://station.test", "Host": "station.test:443"},
            200,
        ),
        ("secret", {"Authorization": "Bearer secret", "Origin": "https://other.test"}, 403),
        ("secret", {"Authorization": "Bearer wrong"}, 401),
        ("secret", {}, 401),
        (None, {"Authorization": "Bearer secret"}, 403),
    ],
)
def test_reverse_proxy_host_is_accepted_only_with_token(detector, token, headers, expected_status):
    http = create_client(detector, token=token)
    http.headers["Host"] = "station.test"
    assert http.post("/detect", files=create_upload(), headers=headers).status_code == expected_status
    assert {http.get(path).status_code for path in ("/", "/health")} == {200 if token else 403}
