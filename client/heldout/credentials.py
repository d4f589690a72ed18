"""Files that are likely to hold keys. They leave the user's machine only when they are asked for."""

from __future__ import annotations

import re
from fnmatch import translate
from pathlib import Path

# Matched against the end of a path, in lower case.
CREDENTIALS = (
    *(".env", ".env.*", ".env-*", ".env_*", "*.env", ".envrc", ".secrets", ".secrets/*", ".secrets.*", "secrets.env.*"),
    *(".netrc", "_netrc", ".pypirc", ".npmrc", ".pgpass", ".my.cnf", ".git-credentials", ".s3cfg", ".boto"),
    *(".ssh/*", ".gnupg/*", ".aws/*", ".azure/*", ".kube/*", ".docker/config.json", ".config/gcloud/*", "kubeconfig"),
    *("id_rsa", "id_dsa", "id_ecdsa", "id_ed25519", "*.key", "*.p12", "*.pfx", "*.jks", "*.ppk", "*.tfstate"),
    *("credentials", "*credentials.json", "credentials.y*ml", "credentials.toml", "credentials.ini", "rclone.conf"),
    *("secrets.json", "secrets.y*ml", "secrets.toml", "secrets.ini", "client_secret*.json", "service?account*.json"),
    *("kaggle.json", "token.json", "huggingface/token", "huggingface/stored_tokens", "connection.json", ".*_token"),
    *(".vault-token", "hf_token", "hf_token.txt", "*api_key", "*api_key.txt", "*api_keys.json", "*api_keys.txt"),
)
_CREDENTIALS = re.compile("|".join(translate(f"*/{name}") for name in CREDENTIALS))
_TEMPLATES = (".example", ".sample", ".template", ".dist", ".pub")
# With the key's first characters, since code may well mention the heading.
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(?:\s|\\n)+(?:[\w+/]{16}|Proc-Type)")
_KEY_FILE_BYTES = 16 * 1024


def holds_credentials(path: Path, name: str) -> bool:
    if _CREDENTIALS.match(f"/{name.lower()}") and not name.lower().endswith(_TEMPLATES):
        return True
    # A script that has a key in it is still needed.
    if path.is_symlink() or path.suffix in (".py", ".sh") or path.stat().st_size > _KEY_FILE_BYTES:
        return False
    return bool(_PRIVATE_KEY.search(path.read_bytes()))
