"""The keywords that a result cell may hold instead of a number."""

PENDING = "pending"
FAILED = "failed"
STATUS_KEYWORDS = PENDING, FAILED
