"""Users' text, made safe to show."""

import re

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_SERVER_URL = re.compile(r"(?i)(redis|postgres)[\w+]*://")
_SECRETS = (
    re.compile(r"(:/+[^/:\s]*:)\S*(?=@)"),  # a URL's password
    re.compile(r"(?i)(\bredis[\w+]*:/+)[^:\s]+(?=@)"),  # Redis's, without the colon before it
    re.compile(r"(?i)((?:password|X-Amz-Security-Token|[?&](?:X-Amz-)?Signature)=)[^&\s]+"),
    re.compile(r"(\bBearer )[^'\"\n]{8,}"),  # an HTTP library quotes a header that it refuses
    re.compile(r"(\bhf_)[A-Za-z]{30,}"),
    re.compile(r"(\bfarm_)[0-9a-f]{64}"),
)


def redact(text: str) -> str:
    """Hide the passwords and tokens in a text."""
    if _SERVER_URL.match(text) and text.count("://") == 1:  # one URL, so a space before @ is a password's
        text = re.sub(r"(?s)\s(?=.*@)", "%20", text)
    for secret in _SECRETS:
        text = secret.sub(r"\1***", text)
    return text


def clean(text: object) -> str:
    """Text with its control characters spelt out, but for line ends and tabs."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], str(text))
