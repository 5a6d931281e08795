"""TLS 1.3 with a certificate at both ends, trusting the federation's CA and no other."""

import ssl

from secagg.errors import InputError
from secagg.pki.authority import Credentials


def mutual_tls(credentials: Credentials, *, server_side: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server_side else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.verify_mode = ssl.CERT_REQUIRED
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    try:
        context.load_verify_locations(credentials.authority)
        context.load_cert_chain(credentials.certificate, credentials.key)
    except OSError as error:
        raise InputError(f"cannot load the certificates in {credentials.home}: {error}") from None
    return context
