"""Reading and updating experiment tables: files, cells, column roles and results.

This package does not import PyTorch, except to raise an `InputError` or an `InputWarning`.
"""

from botorch_mocu.tables.exclusions import ExclusionReason
from botorch_mocu.tables.files import read_table
from botorch_mocu.tables.missing_results import find_missing_results
from botorch_mocu.tables.parsing import ParsedTable, parse_table
from botorch_mocu.tables.results import ReplicateRequests, merge_results
from botorch_mocu.tables.roles import ColumnRoles, ColumnSpec
from botorch_mocu.tables.table import RawTable

__all__ = [
    "ColumnRoles",
    "ColumnSpec",
    "ExclusionReason",
    "ParsedTable",
    "RawTable",
    "ReplicateRequests",
    "find_missing_results",
    "merge_results",
    "parse_table",
    "read_table",
]
