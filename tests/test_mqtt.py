"""Event delivery to real mosquitto brokers on loopback. Records are inserted directly, so no model is loaded."""

import json
import logging
import math
import subprocess
import sys
from contextlib import ExitStack, closing

import pytest
from brokers import TOPIC, Mosquitto, Proxy
from stations import find_free_port, wait_until

import coevoad
from coevoad.station.project import Project, ProjectError
from coevoad.station.sinks.delivery import SinkStatus, deliver_events, get_sink_statuses
from coevoad.station.sinks.mqtt import MqttSink

RESULT_ROW = {
    "path": "/mnt/camera/2027-01-04/SN-4471.jpg",
    "score": 0.9113450646400452,
    "verdict": "review",
    "regions": [{"box": [159, 172, 290, 284], "area": 6725, "score": 0.98, "defect": "scratch", "accepted": False}],
    "rule": {"normal": "a clean bracket", "abnormal": "a scratched bracket", "donor": None, "route": "edited"},
    "ignored": 0.0,
    "model": "948edf93e709849bc087ee1aad05bbef",
    "lists": {"defects": [], "accept": []},
    "thresholds": {"review": 0.2782550194180362, "fail": 0.9545630255463357, "region": 0.55},
}
TIMESTAMP = "2027-01-04T16:59:24.124Z"
UNSUPPORTED_VERSION_CONNACK = b"\x20\x02\x00\x01"


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "project", create=True)


@pytest.fixture
def register_cleanup():
    """Return a function that registers an object's `close` for the end of the test, and returns the object."""
    with ExitStack() as stack:
        yield lambda resource: stack.enter_context(closing(resource))


@pytest.fixture
def broker(tmp_path, register_cleanup):
    return register_cleanup(Mosquitto(tmp_path / "broker"))


@pytest.fixture(autouse=True)
def short_retry_delay(monkeypatch):
    monkeypatch.setattr("coevoad.station.sinks.worker._MIN_RETRY_DELAY_SECONDS", 0.05)
    monkeypatch.setattr("coevoad.station.sinks.worker._MAX_RETRY_DELAY_SECONDS", 0.05)


def insert_results(project, count=1, **extra_fields):
    with project.transaction():
        for _ in range(count):
            project.query(
                "INSERT INTO inspections (time, id, sha256, version, verdict, row) VALUES (?, ?, ?, 1, 'review', ?)",
                *(TIMESTAMP, "SN-4471", "c7" * 32, json.dumps(RESULT_ROW | extra_fields)),
            )


def insert_decision(project, inspection_number, decision):
    with project.transaction():
        project.query("INSERT INTO events (inspection, topic) VALUES (?, 'decisions')", inspection_number)
        project.query(
            "INSERT INTO decisions (event, inspection, time, decision) VALUES (last_insert_rowid(), ?, ?, ?)",
            *(inspection_number, TIMESTAMP, decision),
        )


def deliver_to_urls(project, *urls, ca_file=None):
    return deliver_events(project, [MqttSink.from_url(url, ca_file) for url in urls])


def get_result_numbers(broker):
    return [result["number"] for result in broker.results]


def get_status(project):
    (status,) = get_sink_statuses(project)
    return status


def wait_for_error(project, text=""):
    return wait_until(lambda: text in (error := get_status(project).error or "") and error)


def get_warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]


def restrict_subtopics(broker, *subtopics):
    """Restart the broker, so that the restriction is in force on return."""
    broker.allow_subtopics(*subtopics)
    broker.stop()
    broker.start()


def test_two_destinations_receive_500_results_across_outage_and_slow_link(
    project, tmp_path, register_cleanup, monkeypatch
):
    monkeypatch.setattr("coevoad.station.sinks.mqtt_connection.KEEP_ALIVE_SECONDS", 4)
    early_outage, late_outage = (register_cleanup(Mosquitto(tmp_path / name)) for name in ("early", "late"))
    links = [register_cleanup(Proxy(broker, bytes_per_second=40_000)) for broker in (early_outage, late_outage)]
    expected_numbers = list(range(1, 501))
    early_outage.stop()
    with deliver_to_urls(project, *(link.url for link in links)):
        with project.transaction():
            # At 2 kB each, these 100 alone take longer than the keep-alive interval.
            insert_results(project, 100, regions=RESULT_ROW["regions"] * 14)
            insert_results(project, 400)
        wait_until(lambda: len(late_outage.results) >= 20)
        assert max(status.backlog for status in get_sink_statuses(project)) == 500
        late_outage.stop()
        early_outage.start()
        wait_until(lambda: early_outage.results)
        late_outage.start()
        wait_until(lambda: all(500 in get_result_numbers(broker) for broker in (early_outage, late_outage)), 180)
    assert list(dict.fromkeys(get_result_numbers(late_outage))) == expected_numbers
    # The transfer needs one connection and no retransmission.
    assert (get_result_numbers(early_outage), links[0].protocol_levels.count(5)) == (expected_numbers, 1)
    assert [(status.backlog, status.error) for status in get_sink_statuses(project)] == [(0, None)] * 2


def test_each_destination_keeps_its_own_cursor_across_restarts(project, broker, tmp_path, register_cleanup):
    other_broker = register_cleanup(Mosquitto(tmp_path / "other"))
    insert_results(project)  # It precedes both destinations.
    with deliver_to_urls(project, broker.url), deliver_to_urls(project, other_broker.url):
        insert_results(project, 30)
        wait_until(lambda: 31 in get_result_numbers(broker) and 31 in get_result_numbers(other_broker))
    insert_results(project, 30)
    for destination in (broker, other_broker):
        with deliver_to_urls(project, destination.url):
            wait_until(lambda results=destination.results: len(results) >= 60)
    assert get_result_numbers(broker) == get_result_numbers(other_broker) == list(range(2, 62))


def test_new_destination_warns_about_backlog_of_unused_one(project, broker, caplog):
    project.query("INSERT INTO sinks (destination, cursor) VALUES ('mqtt://misspelled:1883/line', 0)")
    insert_results(project, 3)
    with deliver_to_urls(project, broker.url):
        assert [status.backlog for status in get_sink_statuses(project)] == [0, 3]
    assert "backlog of 3 for mqtt://misspelled:1883/line is not sent" in caplog.text


def test_first_destination_takes_over_migrated_cursor(project, broker):
    insert_results(project, 3)
    project.query("INSERT INTO sinks (destination, cursor) VALUES ('', 1)")
    with deliver_to_urls(project, broker.url):
        wait_until(lambda: 3 in get_result_numbers(broker))
    assert get_result_numbers(broker) == [2, 3]
    assert get_sink_statuses(project) == [SinkStatus(broker.url, is_running=False, backlog=0, error=None)]


def test_results_and_decisions_are_published_in_order_and_flushed_on_exit(project, broker, monkeypatch):
    for module in ("worker", "delivery"):
        monkeypatch.setattr(f"coevoad.station.sinks.{module}.FLUSH_TIMEOUT_SECONDS", 60)
    with deliver_to_urls(project, broker.url):
        insert_results(project, 2)
        insert_decision(project, 1, "good")
        insert_results(project)
        insert_decision(project, 1, None)
    wait_until(lambda: broker.statuses == ["online", "offline"])
    assert broker.topics == ["status", "results", "results", "decisions", "results", "decisions", "status"]
    assert broker.results == list(coevoad.history(project.directory))
    decisions = [(payload["event"], payload["number"], payload["decision"]) for payload in broker.decisions]
    assert decisions == [(3, 1, "good"), (5, 1, None)]


def test_denied_topic_gives_one_warning_and_backlog_until_allowed(project, broker, caplog, monkeypatch):
    restrict_subtopics(broker, "status")
    sink, sent_numbers = MqttSink.from_url(broker.url), []
    send = sink.send
    monkeypatch.setattr(sink, "send", lambda event: send(event) and not sent_numbers.append(event.number))
    with deliver_events(project, [sink]):
        insert_results(project, 5)
        wait_until(lambda: len(sent_numbers) >= 3)
        assert set(sent_numbers) == {1}
        assert f"inspection 1 on {TOPIC}/results (Not authorized)" in wait_for_error(project)
        assert get_status(project).backlog == 5
        broker.allow_subtopics("#")
        wait_until(lambda: 5 in get_result_numbers(broker))
        wait_until(lambda: get_status(project) == SinkStatus(broker.url, is_running=True, backlog=0, error=None))
        assert (get_result_numbers(broker), broker.statuses) == ([1, 2, 3, 4, 5], ["online"])
    assert ["Not authorized" in warning for warning in get_warnings(caplog)] == [True]


def test_results_do_not_overtake_denied_decision(project, broker):
    restrict_subtopics(broker, "results")
    with deliver_to_urls(project, broker.url):
        with project.transaction():
            insert_results(project, 3)
            insert_decision(project, 1, "bad")
            insert_results(project, 3)
        wait_for_error(project, f"{TOPIC}/decisions")
        assert get_status(project).backlog == 4
        broker.allow_subtopics("#")
        wait_until(lambda: 6 in get_result_numbers(broker))
    assert broker.topics[:7] == ["results"] * 3 + ["decisions"] + ["results"] * 3


def test_denied_status_topic_gives_warning_and_does_not_block_results(project, broker, caplog):
    restrict_subtopics(broker, "results")
    with deliver_to_urls(project, broker.url):
        insert_results(project)
        wait_until(lambda: broker.results)
    assert [f"{TOPIC}/status (Not authorized)" in warning for warning in get_warnings(caplog)] == [True]


@pytest.mark.parametrize(
    ("limit", "expected_cause"),
    [("max_packet_size 2000", "maximum packet size is 2000"), ("message_size_limit 2000", "message_size_limit")],
)
def test_oversized_message_is_reported_and_kept(project, broker, limit, expected_cause):
    broker.stop()
    broker.start(limit)
    with deliver_to_urls(project, broker.url):
        with project.transaction():
            insert_results(project)
            insert_results(project, path="x" * 3000)
        wait_for_error(project, expected_cause)
        wait_until(lambda: get_status(project).backlog == 1)
        broker.stop()
        broker.start()
        wait_until(lambda: 2 in get_result_numbers(broker))
    assert list(dict.fromkeys(get_result_numbers(broker))) == [1, 2]


def test_status_is_online_after_client_side_cut(project, broker, register_cleanup):
    link = register_cleanup(Proxy(broker))
    with deliver_to_urls(project, link.url):
        wait_until(lambda: broker.statuses == ["online"])
        link.cut_clients()
        wait_until(lambda: broker.statuses.count("online") == 2)
        link.close_half_open_connections()
        for count in (1, 2):  # After two round trips, the broker has handled the closed connection.
            insert_results(project)
            wait_until(lambda count=count: len(broker.results) == count)
        assert broker.statuses[-1] == "online"


def test_unacknowledged_message_is_sent_again_after_timeout(project, broker, register_cleanup, monkeypatch):
    link = register_cleanup(Proxy(broker))
    with deliver_to_urls(project, link.url):
        insert_results(project)
        wait_until(lambda: get_status(project).backlog == 0)
        with monkeypatch.context() as patch:
            patch.setattr("coevoad.station.sinks.mqtt._ACKNOWLEDGEMENT_TIMEOUT_SECONDS", 0.2)
            link.is_paused = True
            insert_results(project)
            wait_for_error(project, "did not")
        assert get_status(project).backlog == 1
        link.is_paused = False
        link.cut_clients()
        wait_until(lambda: get_result_numbers(broker) == [1, 2])


def test_exit_keeps_unacknowledged_backlog_and_leaves_status_offline(
    project, broker, register_cleanup, monkeypatch, caplog
):
    monkeypatch.setattr("coevoad.station.sinks.worker.FLUSH_TIMEOUT_SECONDS", 0.2)
    monkeypatch.setattr("coevoad.station.sinks.worker.DRAIN_TIMEOUT_SECONDS", 0.2)
    link = register_cleanup(Proxy(broker))
    with deliver_to_urls(project, link.url):
        wait_until(lambda: broker.statuses == ["online"])
        link.is_paused = True
        insert_results(project, 3)
    assert get_status(project) == SinkStatus(link.url, is_running=False, backlog=3, error=None)
    assert "backlog of 3" in caplog.text
    wait_until(lambda: broker.statuses == ["online", "offline"])


@pytest.mark.parametrize("reply", [UNSUPPORTED_VERSION_CONNACK, b""], ids=["connack", "no connack"])
def test_version_311_broker_receives_results_with_warning(project, broker, register_cleanup, caplog, reply):
    link = register_cleanup(Proxy(broker, version_5_rejections=math.inf, rejection_reply=reply))
    with deliver_to_urls(project, link.url):
        insert_results(project, 40)
        wait_until(lambda: len(broker.results) == 40)
    wait_until(lambda: broker.statuses == ["online", "offline"])
    assert (get_result_numbers(broker), set(link.protocol_levels)) == (list(range(1, 41)), {4})
    assert ["3.1.1, which can't confirm" in warning for warning in get_warnings(caplog)] == [True]


def test_one_failed_handshake_does_not_downgrade_protocol(project, broker, register_cleanup):
    link = register_cleanup(Proxy(broker, version_5_rejections=1))
    with deliver_to_urls(project, link.url):
        wait_until(lambda: broker.statuses == ["online"])
    assert link.protocol_levels[-1] == 5


def test_password_is_checked_and_never_shown(project, tmp_path, register_cleanup, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "coevoad")
    broker = register_cleanup(Mosquitto(tmp_path / "broker", password="right/secret"))
    monkeypatch.setenv("COEVOAD_MQTT_PASSWORD", "right/secret")
    with deliver_to_urls(project, broker.url.replace("//", "//station:wrong-secret@")):
        insert_results(project)
        assert "user name and password" in wait_for_error(project)
        assert "secret" not in repr(get_sink_statuses(project))
    with deliver_to_urls(project, broker.url.replace("//", "//station@")):
        wait_until(lambda: get_result_numbers(broker) == [1])
    monkeypatch.delenv("COEVOAD_MQTT_PASSWORD")
    with deliver_to_urls(project, broker.url.replace("//", "//station:right%2Fsecret@")):
        insert_results(project)
        wait_until(lambda: get_result_numbers(broker) == [1, 2])
    assert "secret" not in caplog.text


def test_tls_needs_private_ca_and_matching_host_name(project, tmp_path, register_cleanup):
    broker = register_cleanup(Mosquitto(tmp_path / "broker", use_tls=True))
    url = f"mqtts://127.0.0.1:{broker.tls_port}/{TOPIC}"
    with deliver_to_urls(project, url):
        insert_results(project, 40)
        assert "certificate is not trusted" in wait_for_error(project, "--mqtt-ca")
    with deliver_to_urls(project, url, ca_file=broker.ca_file):
        wait_until(lambda: get_result_numbers(broker) == list(range(1, 41)))
    for index, (wrong_url, expected_cause) in enumerate(
        [
            (url.replace("127.0.0.1", "localhost"), "not valid for the host name localhost"),
            (url.replace("mqtts", "mqtt"), "needs mqtts://"),
            (broker.url.replace("mqtt", "mqtts"), "TLS handshake failed"),
        ]
    ):
        other_project = Project(tmp_path / f"project-{index}", create=True)
        with deliver_to_urls(other_project, wrong_url, ca_file=broker.ca_file):
            assert expected_cause in wait_for_error(other_project)


def test_refused_connection_is_reported_to_another_process(project):
    port = find_free_port()
    code = (
        "import sys; from coevoad.station.project import Project; "
        "from coevoad.station.sinks.delivery import get_sink_statuses; print(get_sink_statuses(Project(sys.argv[1])))"
    )
    with deliver_to_urls(project, f"mqtt://127.0.0.1:{port}"):
        insert_results(project, 2)
        error = wait_for_error(project)
        output = subprocess.check_output([sys.executable, "-c", code, project.directory], text=True)
    assert "connection was refused" in error
    assert output.strip() == repr([SinkStatus(f"mqtt://127.0.0.1:{port}/coevoad", True, 2, error)])


def test_second_publisher_to_one_destination_waits_and_takes_over(project, broker):
    with ExitStack() as first_publisher:
        first_publisher.enter_context(deliver_to_urls(project, broker.url, f"{broker.url}/"))
        with deliver_to_urls(Project(project.directory), broker.url):
            insert_results(project, 20)
            wait_until(lambda: len(broker.results) >= 20)
            assert broker.statuses == ["online"]
            first_publisher.close()
            insert_results(project, 20)
            wait_until(lambda: len(broker.results) >= 40)
            assert broker.statuses == ["online", "offline", "online"]
    assert get_result_numbers(broker) == list(range(1, 41))


def test_delivery_continues_while_cursor_cannot_be_stored(project, broker, monkeypatch):
    def raise_disk_full(*_):
        raise ProjectError("database or disk is full")

    with deliver_to_urls(project, broker.url):
        with monkeypatch.context() as patch:
            patch.setattr("coevoad.station.sinks.worker.write_cursor", raise_disk_full)
            insert_results(project, 20)
            wait_until(lambda: len(broker.results) >= 20)
            assert get_status(project).backlog == 20
        wait_until(lambda: get_status(project).backlog == 0)
    assert get_result_numbers(broker) == list(range(1, 21))


@pytest.mark.parametrize(
    "url",
    [
        "broker",
        "http://user:secret@broker:80",
        "mqtt://user:secret@broker:x",
        "mqtt://a..b",
        "mqtt://broker/a/#",
        "mqtt://broker/a%00",
    ],
)
def test_invalid_url_is_rejected_without_quoting_it(url):
    with pytest.raises(coevoad.CoevoadError, match="write the broker as") as raised:
        MqttSink.from_url(url)
    assert "secret" not in str(raised.value)


def test_invalid_ca_file_is_rejected_before_connecting(tmp_path):
    (tmp_path / "invalid.pem").write_text("not a certificate")
    for name in ("invalid.pem", "missing.pem"):
        with pytest.raises(coevoad.CoevoadError, match=f"{name} can't be read"):
            MqttSink.from_url("mqtts://broker", tmp_path / name)
