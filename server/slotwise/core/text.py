"""Text that UTF-8 can hold."""

import re

_SURROGATE = re.compile("[\ud800-\udfff]")


def well_formed(text: str) -> str:
    """JSON can spell half of a surrogate pair, which no encoder takes. It becomes U+FFFD."""
    return _SURROGATE.sub("\ufffd", text)
