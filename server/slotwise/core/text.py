"""Small operations on text."""

import json
import re
from os.path import commonprefix

_SURROGATE = re.compile("[\ud800-\udfff]")


def well_formed(text: str) -> str:
    """JSON can spell half of a surrogate pair, which no encoder takes. It becomes U+FFFD."""
    return _SURROGATE.sub("\ufffd", text)


def compact_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def amount(size: int) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


def common_start(*texts: str) -> str:
    return commonprefix(texts)  # noqa: RUF071 (these are not paths)
