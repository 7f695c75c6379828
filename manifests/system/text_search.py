"""Rule out text quickly.

pydantic matches patterns with Rust's regex engine, which searches with SIMD even when it ignores
case. That is several times faster than Python's `lower` and `find`, or glibc's `strcasestr`.
"""

from functools import lru_cache

from pydantic_core import SchemaValidator, ValidationError, core_schema

_LONGEST_PATTERN = 64


def may_hold(data: bytes, lowered: bytes) -> bool:
    """False only if `data.lower()` lacks the ASCII text `lowered`."""
    try:
        _text_with(lowered[:_LONGEST_PATTERN]).validate_python(data)
    except ValidationError as error:  # it is also raised for data that is not UTF-8
        return error.errors()[0]["type"] != "string_pattern_mismatch"
    return True


@lru_cache(1)
def _text_with(lowered: bytes) -> SchemaValidator:
    escaped = "".join(f"\\x{byte:02x}" for byte in lowered)
    return SchemaValidator(core_schema.str_schema(pattern=f"(?i-u){escaped}"))
