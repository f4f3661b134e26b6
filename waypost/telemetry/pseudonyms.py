"""Stand-ins for user ids and thread names that are personal: they can be grouped by, but not read."""

import base64
import hmac
import os

from waypost.settings.telemetry import TelemetrySettings
from waypost.telemetry.masking import mask

_DIGITS_OF_A_PHONE = 7


def pseudonym(settings: TelemetrySettings, name: str) -> str:
    """The name itself if it is harmless, else a stable stand-in such as `anon-mfrggzdfmztwq2lk`."""
    is_number = sum(map(str.isdigit, name)) >= _DIGITS_OF_A_PHONE and not any(map(str.isalpha, name))
    if not is_number and mask(name) == name:
        return name
    # Keyed, because there are few enough phone numbers to try them all against a bare hash.
    given = settings.pseudonym_key and settings.pseudonym_key.get_secret_value()
    key = given or os.environ.get("LANGSMITH_API_KEY") or os.environ.get("LANGCHAIN_API_KEY") or ""
    code = hmac.digest(key.encode(), name.encode(errors="replace"), "sha256")
    return "anon-" + base64.b32encode(code[:10]).decode().lower()
