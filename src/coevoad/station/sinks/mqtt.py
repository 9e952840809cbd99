"""The sink that publishes events to an MQTT broker."""

import json
import logging
import os
import time
from collections import deque
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from coevoad.errors import require_extra
from coevoad.hashing import hash_values
from coevoad.station.events import Event
from coevoad.station.sinks.mqtt_config import BrokerConfig, parse_broker_url
from coevoad.station.sinks.protocol import SinkError

if TYPE_CHECKING:
    from coevoad.station.sinks.mqtt_connection import MqttConnection

# A keep-alive ping waits behind the messages in flight, so the window is limited in bytes as well as in messages.
_WINDOW_COUNT, _WINDOW_BYTES = 16, 8192
_ACKNOWLEDGEMENT_TIMEOUT_SECONDS = 30.0
_OFFLINE_TIMEOUT_SECONDS = 2.0
# Every broker must accept a client identifier of up to 23 letters and digits.
_CLIENT_ID_LENGTH = 23
logger = logging.getLogger(__name__)


class _Message(NamedTuple):
    packet_id: int
    event: Event
    packet_bytes: int
    deadline: float


class MqttSink:
    """Publishes each event as JSON to `TOPIC/results` or `TOPIC/decisions`, and keeps `TOPIC/status` current."""

    def __init__(self, config: BrokerConfig) -> None:
        self.destination = config.url
        self._config = config
        self._connection: MqttConnection | None = None
        self._in_flight: deque[_Message] = deque()
        self._window_count = 1
        self._logged_warnings: set[str] = set()

    @classmethod
    def from_url(cls, url: str, ca_file: str | os.PathLike[str] | None = None) -> MqttSink:
        """Validate the arguments and return a sink, without connecting.

        Args:
            url: `mqtt://[USER:PASSWORD@]HOST[:PORT][/TOPIC]`, or the same with `mqtts://` for TLS.
            ca_file: A PEM file of CA certificates that an `mqtts://` connection trusts beside the system's.

        Example:
            >>> MqttSink.from_url("mqtt://broker/line4").destination
            'mqtt://broker:1883/line4'
        """
        with require_extra("mqtt"):
            import paho.mqtt.client  # noqa: F401
        config = parse_broker_url(url, ca_file)
        if ca_file is not None and config.tls_context is None:
            logger.warning("%s is not encrypted: the CA file applies only to mqtts:// URLs.", config.url)
        return cls(config)

    def connect(self, project_id: str) -> None:
        if self._connection is not None:
            return
        from coevoad.station.sinks.mqtt_connection import open_connection

        # With a stable identifier, the broker closes a half-open predecessor now. Otherwise that connection's will
        # would be published later, and replace "online".
        client_id = f"coevoad{hash_values(project_id, self.destination)}"[:_CLIENT_ID_LENGTH]
        connection = open_connection(self._config, client_id)
        try:
            self._publish_status(connection, "online", _ACKNOWLEDGEMENT_TIMEOUT_SECONDS)
        except SinkError:
            connection.abort()
            raise
        self._connection = connection
        if not connection.has_reason_codes:
            self._warn_once(
                f"{self.destination} supports only MQTT 3.1.1, which can't confirm that a message was accepted: "
                "a message that the broker denies or discards counts as delivered."
            )

    def send(self, event: Event) -> bool:
        if (connection := self._connection) is None:
            return False
        topic, payload = f"{self._config.topic}/{event.topic}", json.dumps(event.payload).encode()
        packet_bytes = _compute_packet_size(topic, payload)
        if self._in_flight and not self._fits_window(connection, event, packet_bytes):
            return False
        if packet_bytes > connection.max_packet_bytes:
            raise SinkError(
                f"{self._describe_event(event)} has {packet_bytes} bytes, and the broker's maximum packet size is "
                f"{connection.max_packet_bytes}; raise that limit and restart the broker"
            )
        deadline = time.monotonic() + _ACKNOWLEDGEMENT_TIMEOUT_SECONDS
        self._in_flight.append(_Message(connection.publish(topic, payload), event, packet_bytes, deadline))
        return True

    def poll(self, timeout_seconds: float) -> int | None:
        if (connection := self._connection) is None:
            time.sleep(timeout_seconds)
            return None
        try:
            connection.poll(timeout_seconds)
            self._check_timeout(connection)
        except SinkError:
            if (number := self._pop_accepted(connection)) is not None:
                return number  # The next call raises again.
            connection.abort()
            self._forget_connection()
            raise
        if (number := self._pop_accepted(connection)) is None:
            self._check_rejection(connection)
        return number

    def disconnect(self) -> None:
        if (connection := self._connection) is None:
            return
        # Messages in flight may fill the broker's Receive Maximum. The will then publishes "offline" instead.
        if not self._in_flight:
            with suppress(SinkError):
                self._publish_status(connection, "offline", _OFFLINE_TIMEOUT_SECONDS)
                connection.close()
        connection.abort()
        self._forget_connection()

    def _fits_window(self, connection: MqttConnection, event: Event, packet_bytes: int) -> bool:
        """Permissions are per topic, so a window has one topic: an allowed message can't overtake a denied one."""
        return (
            len(self._in_flight) < min(self._window_count, connection.max_in_flight_count)
            and event.topic == self._in_flight[0].event.topic
            and packet_bytes + sum(message.packet_bytes for message in self._in_flight) <= _WINDOW_BYTES
            and packet_bytes <= connection.max_packet_bytes
            and not any(reason.is_failure for reason in connection.acknowledgements.values())
        )

    def _pop_accepted(self, connection: MqttConnection) -> int | None:
        """Remove the leading messages that the broker has accepted, and return the last one's event number."""
        number = None
        while self._in_flight:
            reason = connection.acknowledgements.get(self._in_flight[0].packet_id)
            if reason is None or reason.is_failure:
                break
            message = self._in_flight.popleft()
            del connection.acknowledgements[message.packet_id]
            number, self._window_count = message.event.number, _WINDOW_COUNT
        return number

    def _check_timeout(self, connection: MqttConnection) -> None:
        now = time.monotonic()
        for message in self._in_flight:
            if now > message.deadline and message.packet_id not in connection.acknowledgements:
                raise SinkError(
                    f"the broker did not acknowledge {self._describe_event(message.event)} "
                    f"within {_ACKNOWLEDGEMENT_TIMEOUT_SECONDS:g} s"
                )

    def _check_rejection(self, connection: MqttConnection) -> None:
        """Raise if the oldest message was rejected, once no other PUBACK is outstanding. The connection stays open."""
        if self._in_flight and all(message.packet_id in connection.acknowledgements for message in self._in_flight):
            message = self._in_flight[0]
            reason = connection.acknowledgements[message.packet_id]
            connection.acknowledgements.clear()
            self._reset_window()
            raise SinkError(f"the broker rejected {self._describe_event(message.event)} ({reason})")

    def _reset_window(self) -> None:
        """Send one message until it is accepted, so that retries don't repeat the messages after a rejected one."""
        self._in_flight.clear()
        self._window_count = 1

    def _forget_connection(self) -> None:
        self._connection = None
        self._reset_window()

    def _publish_status(self, connection: MqttConnection, status: str, timeout_seconds: float) -> None:
        packet_id = connection.publish(connection.status_topic, status.encode(), retain=True)
        connection.poll_until(lambda: packet_id in connection.acknowledgements, timeout_seconds)
        if (reason := connection.acknowledgements.pop(packet_id)).is_failure:
            self._warn_once(f"{self.destination} rejected the message on {connection.status_topic} ({reason}).")

    def _describe_event(self, event: Event) -> str:
        return f"the message for inspection {event.payload['number']} on {self._config.topic}/{event.topic}"

    def _warn_once(self, message: str) -> None:
        if message not in self._logged_warnings:
            self._logged_warnings.add(message)
            logger.warning("%s", message)


def _compute_packet_size(topic: str, payload: bytes) -> int:
    """Return the size in bytes of an MQTT 5 PUBLISH packet with QoS 1 and no properties."""
    # The topic length, the packet identifier and the property length take 2, 2 and 1 bytes.
    remaining_length = len(topic.encode()) + len(payload) + 5
    # The fixed header has 1 byte for the packet type, and 1 for each 7 bits of the remaining length.
    return 1 + (remaining_length.bit_length() + 6) // 7 + remaining_length
