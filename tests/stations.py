"""Watches and servers on loopback, and helpers that wait for them."""

import io
import socket
import threading
import time
from contextlib import contextmanager

import uvicorn
from PIL import Image

import coevoad


def encode_image(pixels, file_format="png", **options):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, file_format, **options)
    return file.getvalue()


def wait_until(condition, timeout_seconds=60):
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"{condition} was still false after {timeout_seconds} s"
        time.sleep(0.02)
    return result


def list_ids(rows):
    return [row["id"] for row in rows]


def record_image(service, file_name, pixels):
    return service.record_inspection(service.inspect_image(file_name, encode_image(pixels)))


def upload_example(http, path, pixels):
    return http.post("/page/teach/examples", files={"file": encode_image(pixels)}, data={"path": path}).json()


def wait_for_draft(http):
    return wait_until(lambda: (state := http.get("/page/teach").json()) and not state["progress"] and state)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def run_watch(directory, project, model=None, precision="fp32", **options):
    """Run `coevoad.watch` in a thread, and yield the list that its rows are appended to."""
    rows, stop, errors = [], threading.Event(), []

    def collect_rows():
        try:
            rows.extend(coevoad.watch(directory, project, model, precision=precision, stop=stop, **options))
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=collect_rows)
    thread.start()
    try:
        yield rows
    finally:
        stop.set()
        thread.join()
        if errors:
            raise errors[0]


@contextmanager
def run_server(app, port):
    server = uvicorn.Server(uvicorn.Config(app, port=port, log_level="warning"))
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        wait_until(lambda: server.started)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.should_exit = True
        thread.join()
