"""A self-signed certificate for 127.0.0.1, which both ends of a test use and trust."""

import datetime
import ipaddress
import ssl
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


class Tls:
    def __init__(self):
        key = ec.generate_private_key(ec.SECP256R1())
        name = x509.Name.from_rfc4514_string("CN=test")
        now, day = datetime.datetime.now(datetime.timezone.utc), datetime.timedelta(days=1)
        hosts = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
        builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        certificate = builder.add_extension(hosts, False).sign(key, hashes.SHA256())
        pem = serialization.Encoding.PEM
        self.certificate, self.key = Path("certificate.pem"), Path("key.pem")
        self.certificate.write_bytes(certificate.public_bytes(pem))
        plain = serialization.NoEncryption()
        self.key.write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain))

    def server_context(self):
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=self.certificate)
        context.load_cert_chain(self.certificate, self.key)
        context.verify_mode = ssl.CERT_REQUIRED
        return context

    def grpc_credentials(self):
        import grpc

        certificate = self.certificate.read_bytes()
        return grpc.ssl_server_credentials(
            [(self.key.read_bytes(), certificate)], certificate, True
        )
