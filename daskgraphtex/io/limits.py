"""Size limits for tables and archive members, checked before they are expanded in memory."""

MAX_TABLE_BYTES = 2**30  # uncompressed
MAX_TABLE_LINES = 20_000_000
MAX_TABLE_CELLS = 100_000_000
MAX_WORKBOOK_CELLS = 20_000_000
MAX_WORKSHEET_ROWS = 2**20  # as in Excel and LibreOffice
MAX_TABLE_COMPRESSION_RATIO = 200
MAX_IMAGE_COMPRESSION_RATIO = 50  # unless the image's header accounts for the size
MAX_BYTES_PER_PIXEL = 8
MAX_TIFF_MEMBER_BYTES = 16 * 2**30
UNCHECKED_BYTES = 64 * 2**20  # no compression ratio is enforced up to this uncompressed size
TABLE_LIMIT_REMEDY = "Check that it is the intended table, and remove unused rows and columns."


class LimitExceededError(ValueError):
    """An input exceeds a size limit. The message is a predicate, to follow the input's name."""


def check_limit(count: int, limit: int, unit: str) -> None:
    """Raise `LimitExceededError` if `count` exceeds `limit`. `unit` is a plural noun."""
    if count > limit:
        raise LimitExceededError(f"exceeds the limit of {limit:,} {unit}")


def check_expansion(size: int, compressed_size: int, max_ratio: int) -> None:
    """Raise `LimitExceededError` if `size` exceeds both `UNCHECKED_BYTES` and `max_ratio * compressed_size`."""
    if size > max(UNCHECKED_BYTES, max_ratio * compressed_size):
        raise LimitExceededError(
            f"expands from {compressed_size:,} to {size:,} bytes, which exceeds the limit of {max_ratio} times"
        )


def check_table_expansion(size: int, compressed_size: int) -> None:
    """Check the uncompressed `size` of a table, and its ratio to `compressed_size`."""
    check_limit(size, MAX_TABLE_BYTES, "bytes")
    check_expansion(size, compressed_size, MAX_TABLE_COMPRESSION_RATIO)
