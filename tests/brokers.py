"""A real MQTT broker on loopback, a TCP proxy that degrades the link to it, and certificates for it."""

import json
import os
import shutil
import signal
import socket
import subprocess
import threading
import time
from contextlib import suppress

import paho.mqtt.client as mqtt
import pytest
from stations import find_free_port, wait_until

TOPIC = "plant/line"
LOOPBACK = "127.0.0.1"


def create_certificates(directory):
    """Write ca.pem, and broker.pem and broker.key for 127.0.0.1. Return the path of ca.pem."""
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2"
    for arguments in (
        "-subj /CN=test-ca -keyout ca.key -out ca.pem",
        "-subj /CN=test-broker -keyout broker.key -out broker.pem -CA ca.pem -CAkey ca.key "
        f"-addext subjectAltName=IP:{LOOPBACK} -addext basicConstraints=CA:FALSE",
    ):
        subprocess.run(f"{request} {arguments}".split(), cwd=directory, check=True, capture_output=True)
    return directory / "ca.pem"


class Mosquitto:
    """A running broker that persists its sessions across restarts, with a subscriber to `TOPIC/#`.

    `results`, `decisions` and `statuses` hold the received payloads, and `topics` each message's subtopic, in order.
    With `password`, the user "station" must send it. With `use_tls`, `tls_port` serves a certificate from `ca_file`.
    """

    def __init__(self, directory, *, password=None, use_tls=False):
        self._executable = shutil.which("mosquitto", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
        if not self._executable:
            pytest.skip("needs the mosquitto broker")
        directory.mkdir(parents=True, exist_ok=True)
        self._directory = directory
        self.port, self.tls_port = find_free_port(), find_free_port()
        self.url = f"mqtt://{LOOPBACK}:{self.port}/{TOPIC}"
        self.results, self.decisions, self.statuses, self.topics = [], [], [], []
        self._config_lines = [
            "user root",
            "max_queued_messages 100000",  # With 0 (unlimited), mosquitto 2.0.11 disconnects after a denied message.
            "set_tcp_nodelay true",
            "persistence true",
            f"persistence_location {directory}/",
            f"acl_file {directory}/acl",
            f"allow_anonymous {'false' if password else 'true'}",
            f"listener {self.port} {LOOPBACK}",
        ]
        if password:
            (directory / "passwords").write_text(f"station:{password}\nsubscriber:{password}\n")
            subprocess.run(["mosquitto_passwd", "-U", directory / "passwords"], check=True, capture_output=True)
            self._config_lines.append(f"password_file {directory}/passwords")
        if use_tls:
            self.ca_file = create_certificates(directory)
            self._config_lines += [
                f"listener {self.tls_port} {LOOPBACK}",
                f"certfile {directory}/broker.pem",
                f"keyfile {directory}/broker.key",
            ]
        self._write_acl(["#"])
        self.start()
        self._subscribe(password)

    def start(self, *extra_config_lines):
        config_path = self._directory / "mosquitto.conf"
        config_path.write_text("\n".join([*extra_config_lines, *self._config_lines, ""]))
        self._process = subprocess.Popen([self._executable, "-c", config_path], stderr=subprocess.DEVNULL)
        wait_until(self._is_listening)

    def stop(self):
        self._process.terminate()
        self._process.wait()

    def close(self):
        self._client.disconnect()
        self.stop()
        self._client.loop_stop()

    def allow_subtopics(self, *subtopics):
        """Let publishers write only these subtopics. The running broker applies the change asynchronously."""
        self._write_acl(subtopics)
        self._process.send_signal(signal.SIGHUP)

    def _is_listening(self):
        assert self._process.poll() is None, f"mosquitto exited with status {self._process.returncode}"
        with socket.socket() as probe:
            return probe.connect_ex((LOOPBACK, self.port)) == 0

    def _write_acl(self, subtopics):
        rules = [f"topic write {TOPIC}/{subtopic}" for subtopic in subtopics]
        lines = [*rules, "user station", *rules, "user subscriber", "topic read #", ""]
        (self._directory / "acl").write_text("\n".join(lines))

    def _subscribe(self, password):
        subscribed = threading.Event()
        client = self._client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2, "tests", clean_session=False)
        client.username_pw_set("subscriber", password)
        client.on_connect = lambda *_: subscribed.is_set() or client.subscribe(f"{TOPIC}/#", qos=1)
        client.on_subscribe, client.on_message = lambda *_: subscribed.set(), self._store_message
        client.reconnect_delay_set(1, 1)
        client.connect(LOOPBACK, self.port)
        client.loop_start()
        assert subscribed.wait(30)

    def _store_message(self, _client, _userdata, message):
        subtopic = message.topic.removeprefix(f"{TOPIC}/")
        self.topics.append(subtopic)
        if subtopic == "status":
            self.statuses.append(message.payload.decode())
        else:
            {"results": self.results, "decisions": self.decisions}[subtopic].append(json.loads(message.payload))


class Proxy:
    """Forwards TCP connections to a broker on loopback.

    `bytes_per_second` limits the direction towards the broker. The next `version_5_rejections` MQTT 5 handshakes are
    answered with `rejection_reply` and closed. `protocol_levels` lists the level of each forwarded CONNECT.
    While `is_paused`, data from clients is discarded.
    """

    def __init__(self, broker, bytes_per_second=None, version_5_rejections=0, rejection_reply=b""):
        self.protocol_levels, self.is_paused = [], False
        self._broker_port, self._bytes_per_second = broker.port, bytes_per_second
        self._version_5_rejections, self._rejection_reply = version_5_rejections, rejection_reply
        self._client_sockets, self._broker_sockets, self._half_open_sockets = [], [], []
        self._listener = socket.create_server((LOOPBACK, 0))
        self.url = f"mqtt://{LOOPBACK}:{self._listener.getsockname()[1]}/{TOPIC}"
        threading.Thread(target=self._accept_clients, daemon=True).start()

    def cut_clients(self):
        """Close the clients' connections, while the broker's side stays open as after a lost route."""
        self._half_open_sockets += self._broker_sockets
        _shut_down(*self._client_sockets)

    def close_half_open_connections(self):
        """Let the broker notice the cut, as it does when the keep-alive expires."""
        _shut_down(*self._half_open_sockets)

    def close(self):
        sockets = [self._listener, *self._client_sockets, *self._broker_sockets]
        _shut_down(*sockets)
        for open_socket in sockets:
            open_socket.close()

    def _accept_clients(self):
        with suppress(OSError):
            while True:
                client_socket, _ = self._listener.accept()
                self._client_sockets.append(client_socket)
                try:
                    self._forward_client(client_socket)
                except OSError:
                    _shut_down(client_socket)

    def _forward_client(self, client_socket):
        connect_packet = client_socket.recv(4096)
        protocol_level = connect_packet[connect_packet.index(b"MQTT") + 4]
        if protocol_level == 5 and self._version_5_rejections:
            self._version_5_rejections -= 1
            client_socket.sendall(self._rejection_reply)
            _shut_down(client_socket)
            return
        broker_socket = socket.create_connection((LOOPBACK, self._broker_port))
        self._broker_sockets.append(broker_socket)
        self.protocol_levels.append(protocol_level)
        broker_socket.sendall(connect_packet)
        for arguments in ((client_socket, broker_socket, True), (broker_socket, client_socket, False)):
            arguments[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self._copy_stream, args=arguments, daemon=True).start()

    def _copy_stream(self, source, target, is_upstream):
        with suppress(OSError):
            while chunk := source.recv(1024):
                if is_upstream and self._bytes_per_second:
                    time.sleep(len(chunk) / self._bytes_per_second)
                if not (is_upstream and self.is_paused):
                    target.sendall(chunk)
        if target not in self._half_open_sockets:
            _shut_down(target)


def _shut_down(*sockets):
    for open_socket in sockets:
        with suppress(OSError):
            open_socket.shutdown(socket.SHUT_RDWR)
