"""The address, credentials and TLS context of an MQTT broker."""

import os
import ssl
from dataclasses import dataclass, field
from urllib.parse import quote, unquote, urlsplit

from coevoad.errors import CoevoadError

_DEFAULT_PORTS = {"mqtt": 1883, "mqtts": 8883}
_DEFAULT_TOPIC = "coevoad"
# A URL may contain a password, so no error message quotes it.
_URL_USAGE = "write the broker as mqtt://[USER:PASSWORD@]HOST[:PORT][/TOPIC], or with mqtts:// for TLS"


@dataclass(frozen=True)
class BrokerConfig:
    host: str
    port: int
    topic: str
    username: str | None
    password: str | None = field(repr=False)
    tls_context: ssl.SSLContext | None = field(repr=False)

    @property
    def url(self) -> str:
        """The normalized URL, without credentials."""
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{'mqtts' if self.tls_context else 'mqtt'}://{host}:{self.port}/{quote(self.topic)}"


def parse_broker_url(url: str, ca_file: str | os.PathLike[str] | None) -> BrokerConfig:
    """Validate `url` and `ca_file` without connecting. COEVOAD_MQTT_PASSWORD applies if `url` has no password."""
    try:
        parts = urlsplit(url, allow_fragments=False)
        default_port = _DEFAULT_PORTS[parts.scheme]
        port = parts.port or default_port
        (parts.hostname or "").encode("idna")  # The resolver raises this UnicodeError for an empty or long label.
    except ValueError, KeyError:
        raise CoevoadError(_URL_USAGE) from None
    topic = unquote(parts.path).strip("/") or _DEFAULT_TOPIC
    if not parts.hostname or parts.query or "+" in topic or "#" in topic or not topic.isprintable():
        raise CoevoadError(f"{_URL_USAGE}; a topic has no wildcards or control characters")
    return BrokerConfig(
        host=parts.hostname,
        port=port,
        topic=topic,
        username=unquote(parts.username) if parts.username else None,
        password=unquote(parts.password) if parts.password else os.environ.get("COEVOAD_MQTT_PASSWORD"),
        tls_context=_create_tls_context(ca_file) if parts.scheme == "mqtts" else None,
    )


def _create_tls_context(ca_file: str | os.PathLike[str] | None) -> ssl.SSLContext:
    """Verify the certificate chain and the host name, trusting the system's CAs and those in `ca_file`."""
    # ssl.create_default_context() adds VERIFY_X509_STRICT, which rejects private CAs without a keyUsage extension.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_default_certs()
    if ca_file is not None:
        try:
            context.load_verify_locations(ca_file)
        except OSError as error:
            raise CoevoadError(f"the CA file {ca_file} can't be read as PEM certificates: {error}") from error
    return context
