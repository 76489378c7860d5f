"""Text files as editors and spreadsheets save them."""

import json
from pathlib import Path

from scatr.errors import ScatrError


def read_text(path: Path) -> str:
    """UTF-8, 16 or 32, with or without a byte-order mark."""
    try:
        content = path.read_bytes()
        return content.decode(json.detect_encoding(content))
    except OSError as error:
        raise ScatrError(f"{path}: {error.strerror}") from None
    except UnicodeError:
        raise ScatrError(f"{path} is not Unicode text; save it as UTF-8") from None
