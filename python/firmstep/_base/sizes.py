"""Byte counts as people read them."""

_UNITS = ["KiB", "MiB", "GiB", "TiB"]


def format_size(nbytes: int) -> str:
    """Such as "640 B", "16 KiB" or "19.4 KiB"."""
    power = min(max(nbytes.bit_length() - 1, 0) // 10, len(_UNITS))
    if power == 0:
        return f"{nbytes} B"
    return f"{nbytes / 1024**power:.1f}".removesuffix(".0") + " " + _UNITS[power - 1]


def format_shortfall(required: int, available: int) -> tuple[str, str]:
    """Two sizes that never round to the same text."""
    if format_size(required) == format_size(available):
        return f"{required:,} bytes", f"{available:,} bytes"
    return format_size(required), format_size(available)
