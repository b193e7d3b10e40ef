"""The names of the files that `restock` writes."""

import hashlib
import re

ORDERS_FILE, POLICY_FILE, REPORT_FILE = "orders.csv", "policy.json", "report.html"
_POLICY_DIRECTORY = "policies"
_DIGEST_LENGTH = 10
POLICY_PATTERN = f"{_POLICY_DIRECTORY}/*-{'[0-9a-f]' * _DIGEST_LENGTH}.json"


def build_policy_path(item_key: tuple[str, ...]) -> str:
    """Return a relative path that is portable, and unique on a case-insensitive file system."""
    stem = re.sub(r"[^A-Za-z0-9]+", "_", "_".join(item_key)).strip("_")[:40] or "item"
    digest = hashlib.sha256(repr(item_key).encode()).hexdigest()[:_DIGEST_LENGTH]
    return f"{_POLICY_DIRECTORY}/{stem}-{digest}.json"
