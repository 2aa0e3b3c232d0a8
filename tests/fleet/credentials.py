"""Keys, JWTs and certificates for a nats-server of the test's own."""

import base64
import json
import os
import subprocess

import nkeys


def key(kind):
    return nkeys.from_seed(nkeys.encode_seed(os.urandom(32), getattr(nkeys, f"PREFIX_BYTE_{kind.upper()}")))


def jwt(subject, issuer, kind, **claims):
    def encoded(data):
        return base64.urlsafe_b64encode(data if isinstance(data, bytes) else json.dumps(data).encode()).rstrip(b"=")

    body = {"iss": issuer.public_key.decode(), "sub": subject.public_key.decode(), "iat": 1, "jti": kind, "name": kind}
    signed = (
        encoded({"typ": "JWT", "alg": "ed25519-nkey"})
        + b"."
        + encoded(body | {"nats": {"type": kind, "version": 2, **claims}})
    )
    return (signed + b"." + encoded(issuer.sign(signed))).decode()


def operator_mode(**tiers):
    """Lines for the server, and the text of a credentials file."""
    operator, system, account, user = map(key, ("operator", "account", "account", "user"))
    unlimited = dict.fromkeys(("subs", "data", "payload"), -1)
    accounts = {
        system: jwt(system, operator, "account"),
        account: jwt(account, operator, "account", limits=unlimited | {"conn": -1, "tiered_limits": tiers}),
    }
    preloaded = ", ".join(f'{each.public_key.decode()}: "{token}"' for each, token in accounts.items())
    config = f'operator: "{jwt(operator, operator, "operator")}"\nsystem_account: {system.public_key.decode()}\n'
    creds = (
        f"-----BEGIN NATS USER JWT-----\n{jwt(user, account, 'user', **unlimited)}\n------END NATS USER JWT------\n\n"
    )
    creds += f"-----BEGIN USER NKEY SEED-----\n{user.seed.decode()}\n------END USER NKEY SEED------\n"
    return config + f"resolver: MEMORY\nresolver_preload: {{ {preloaded} }}", creds


def certificate(folder):
    cert, private = folder / "cert.pem", folder / "key.pem"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1 -subj /CN=test"
    extension = "-addext", "subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), *extension, "-out", cert, "-keyout", private], check=True, capture_output=True)
    return cert, private
