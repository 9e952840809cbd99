"""One network connection to an MQTT broker, driven by the calling thread.

Each connection has a new paho client and a clean session. The project's cursor is then the only retransmission
state: paho would otherwise resend its own queue after a reconnect, in addition to the events after the cursor.
"""

import socket
import ssl
import time
from collections.abc import Callable
from typing import Any

from paho.mqtt.client import Client, DisconnectFlags
from paho.mqtt.enums import CallbackAPIVersion, MQTTErrorCode, MQTTProtocolVersion
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode

from coevoad.station.sinks.mqtt_config import BrokerConfig
from coevoad.station.sinks.protocol import SinkError

KEEP_ALIVE_SECONDS = 10
_CONNACK_TIMEOUT_SECONDS = 10.0
_POLL_INTERVAL_SECONDS = 0.05
# The protocol's limits, which apply if CONNACK has no Receive Maximum or Maximum Packet Size.
_MAX_IN_FLIGHT_COUNT, _MAX_PACKET_BYTES = 65_535, 268_435_460
_CREDENTIAL_REASONS = ("Bad user name or password", "Not authorized")
# OpenSSL's X509_V_ERR_HOSTNAME_MISMATCH and X509_V_ERR_IP_ADDRESS_MISMATCH.
_HOST_MISMATCH_CODES = (62, 64)


class ConnectionLostError(SinkError):
    """The connection is unusable."""


class HandshakeError(SinkError):
    """The broker rejected the protocol version, or did not answer CONNECT."""


class MqttConnection:
    """An open connection, whose will sets the retained `TOPIC/status` to "offline"."""

    def __init__(self, config: BrokerConfig, client_id: str, protocol: MQTTProtocolVersion) -> None:
        self.has_reason_codes = protocol == MQTTProtocolVersion.MQTTv5
        self.max_in_flight_count, self.max_packet_bytes = _MAX_IN_FLIGHT_COUNT, _MAX_PACKET_BYTES
        self.status_topic = f"{config.topic}/status"
        # The reason code of each PUBACK by packet identifier. The caller removes those that it has handled.
        self.acknowledgements: dict[int, ReasonCode] = {}
        self._connack_reason: ReasonCode | None = None
        self._disconnect_cause = "the connection to the broker was lost"
        client = self._client = Client(CallbackAPIVersion.VERSION2, client_id, protocol=protocol)
        client.will_set(self.status_topic, "offline", qos=1, retain=True)
        if config.username:
            client.username_pw_set(config.username, config.password)
        if config.tls_context:
            client.tls_set_context(config.tls_context)
        client.on_connect, client.on_publish = self._on_connect, self._on_publish
        client.on_disconnect = self._on_disconnect
        try:
            self._connect(config)
        except SinkError:
            self.abort()
            raise

    def publish(self, topic: str, payload: bytes, retain: bool = False) -> int:
        """Send a QoS 1 message and return its packet identifier. The next `poll` reports a failed write."""
        return self._client.publish(topic, payload, qos=1, retain=retain).mid

    def poll(self, timeout_seconds: float) -> None:
        """Read, write and keep the connection alive. Raise ConnectionLostError if it has ended."""
        result = self._client.loop(timeout_seconds)
        if result == MQTTErrorCode.MQTT_ERR_PROTOCOL:
            self._disconnect_cause = (
                "the broker sent an invalid packet, as mosquitto does for a message over its message_size_limit"
            )
        if result != MQTTErrorCode.MQTT_ERR_SUCCESS or self._client.socket() is None:
            raise ConnectionLostError(self._disconnect_cause)

    def poll_until(self, condition: Callable[[], bool], timeout_seconds: float) -> None:
        deadline = time.monotonic() + timeout_seconds
        while not condition():
            if time.monotonic() >= deadline:
                raise ConnectionLostError(f"the broker did not answer within {timeout_seconds:g} s")
            self.poll(_POLL_INTERVAL_SECONDS)

    def close(self) -> None:
        """Send DISCONNECT, after which the broker discards the will."""
        self._client.disconnect()
        self.abort()

    def abort(self) -> None:
        """Close the socket without DISCONNECT, so that the broker publishes the will."""
        if broker_socket := self._client.socket():
            broker_socket.close()
        # Without this reference cycle, the client closes its internal socket pair as soon as it is unreferenced.
        self._client.on_connect = self._client.on_publish = self._client.on_disconnect = None

    def _connect(self, config: BrokerConfig) -> None:
        try:
            self._client.connect(config.host, config.port, KEEP_ALIVE_SECONDS)
            if isinstance(broker_socket := self._client.socket(), socket.socket):
                broker_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.poll_until(lambda: self._connack_reason is not None, _CONNACK_TIMEOUT_SECONDS)
        except OSError as error:
            raise SinkError(_describe_socket_error(error, config)) from error
        except ConnectionLostError as error:
            if self._connack_reason is None:
                raise HandshakeError(
                    f"the server on port {config.port} did not answer the MQTT handshake; "
                    "check the port, and whether it needs mqtts:// or a client certificate"
                ) from error
        reason = self._connack_reason
        if reason is not None and reason.is_failure:
            error_type = HandshakeError if reason == "Unsupported protocol version" else SinkError
            advice = "; check the user name and password" if reason in _CREDENTIAL_REASONS else ""
            raise error_type(f"the broker rejected the connection ({reason}){advice}")

    def _on_connect(
        self, _client: Client, _userdata: Any, _flags: Any, reason: ReasonCode, properties: Properties | None
    ) -> None:
        self._connack_reason = reason
        self.max_in_flight_count = getattr(properties, "ReceiveMaximum", _MAX_IN_FLIGHT_COUNT)
        self.max_packet_bytes = getattr(properties, "MaximumPacketSize", _MAX_PACKET_BYTES)

    def _on_publish(self, _client: Client, _userdata: Any, packet_id: int, reason: ReasonCode, _: Any) -> None:
        self.acknowledgements[packet_id] = reason

    def _on_disconnect(
        self, _client: Client, _userdata: Any, flags: DisconnectFlags, reason: ReasonCode, _: Any
    ) -> None:
        if flags.is_disconnect_packet_from_server:
            self._disconnect_cause = f"the broker closed the connection ({reason})"
        elif reason == "Keep alive timeout":
            self._disconnect_cause = "the broker did not answer the keep-alive ping"


def open_connection(config: BrokerConfig, client_id: str) -> MqttConnection:
    """Connect with MQTT 5, or with 3.1.1 if the broker supports nothing newer."""
    try:
        return MqttConnection(config, client_id, MQTTProtocolVersion.MQTTv5)
    except HandshakeError:
        # Some 3.1.1 brokers close the socket without CONNACK, but so does a proxy whose broker is restarting. To avoid
        # a needless downgrade, prove that the broker is up, and then try version 5 again.
        MqttConnection(config, client_id, MQTTProtocolVersion.MQTTv311).close()
    try:
        return MqttConnection(config, client_id, MQTTProtocolVersion.MQTTv5)
    except HandshakeError:
        return MqttConnection(config, client_id, MQTTProtocolVersion.MQTTv311)


def _describe_socket_error(error: OSError, config: BrokerConfig) -> str:
    match error:
        case ssl.SSLCertVerificationError() if error.verify_code in _HOST_MISMATCH_CODES:
            return f"the broker's certificate is not valid for the host name {config.host}"
        case ssl.SSLCertVerificationError():
            return (
                f"the broker's certificate is not trusted ({error.verify_message}); "
                "for a private CA, pass its certificate with --mqtt-ca"
            )
        case ssl.SSLError() | ConnectionResetError() if config.tls_context:
            return f"the TLS handshake failed ({error}); check that port {config.port} uses TLS"
        case ConnectionRefusedError():
            return f"the connection was refused; check that a broker listens on {config.host}, port {config.port}"
        case socket.gaierror():
            return f"the host name {config.host} can't be resolved ({error.strerror})"
        case _:
            return f"the broker can't be reached ({error})"
