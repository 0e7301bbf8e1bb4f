"""Save and load a campaign as one JSON file. Loading executes no code."""

import hashlib
import json
import warnings
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from botorch_mocu.campaign.data.loading import parse_campaign_table
from botorch_mocu.campaign.data.source_tasks import SourceTask
from botorch_mocu.campaign.serialization import (
    decode_object,
    decode_table,
    encode_table,
    encode_value,
)
from botorch_mocu.campaign.settings import Settings
from botorch_mocu.campaign.state import CampaignState
from botorch_mocu.exceptions import InputError, InputWarning
from botorch_mocu.priors import Formula, Knowledge
from botorch_mocu.support.files import acquire_write_lock, check_existing_output, write_atomically
from botorch_mocu.tables import ParsedTable, RawTable, find_missing_results
from botorch_mocu.tables.columns import Column
from botorch_mocu.tables.errors import format_list
from botorch_mocu.tables.metadata import classify_metadata_column
from botorch_mocu.tables.substances import infer_column_kind

FORMAT_VERSION = 4

_FILE_PREFIX = '{"botorch_mocu_campaign":'


def _is_storable(statement: Knowledge) -> bool:
    if not isinstance(statement, Formula):
        return True
    priors = (statement.coefficients or {}).values()
    has_only_ranges = all(isinstance(prior, tuple | list) for prior in priors)
    return isinstance(statement.function, str) and has_only_ranges


def save_state(
    state: CampaignState, path: str | PathLike[str], seen_digests: Collection[bytes]
) -> bytes:
    """Write `state` to `path`, and return the digest of the file.

    Raises:
        InputError: If an existing file has results that `state` lacks. A file whose digest is in
            `seen_digests` is replaced without that check.
    """
    settings = state.settings.as_data() | {"earlier": None}
    if not all(map(_is_storable, state.settings.knowledge)):
        settings["knowledge"] = None
    sections = {
        "settings": settings,
        "roles": {
            "features": state.roles.features,
            "numeric": list(filter(state.user_table.is_numeric, state.roles.features)),
            "substances": state.roles.substances,
        },
        "earlier": [
            {"name": task.name, **encode_table(task.table)} for task in state.settings.earlier
        ],
        **encode_table(state.user_table.raw_table),
    }
    encoded_sections = {key: encode_value(section) for key, section in sections.items()}
    text = json.dumps({"botorch_mocu_campaign": FORMAT_VERSION, **encoded_sections})
    with acquire_write_lock(path):
        existing = Path(path).read_bytes() if check_existing_output(path, _FILE_PREFIX) else None
        if existing and _compute_digest(existing) not in seen_digests:
            with warnings.catch_warnings(action="ignore"):
                saved_table, _ = _parse_file(existing, path, knowledge=[])
            if missing := find_missing_results(saved_table, state.user_table):
                raise InputError(
                    f"{path} has results that this campaign has not seen: {format_list(missing)}. "
                    "Load it and tell it the new results, or save under another name."
                )
        write_atomically(path, text)
    return _compute_digest(text.encode())


def load_state(
    path: str | PathLike[str], knowledge: Sequence[Knowledge] | None
) -> tuple[CampaignState, bytes]:
    """Return the saved state and the digest of its file. `knowledge` replaces the saved one."""
    content = Path(path).read_bytes()
    return CampaignState(*_parse_file(content, path, knowledge)), _compute_digest(content)


def _compute_digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()


def _parse_file(
    content: bytes, path: str | PathLike[str], knowledge: Sequence[Knowledge] | None
) -> tuple[ParsedTable, Settings]:
    """Parse a file of any format version, keeping the column roles that it was saved with."""
    try:
        data = json.loads(content, object_hook=decode_object)
        version = data["botorch_mocu_campaign"]
        if version not in range(1, FORMAT_VERSION + 1):
            raise ValueError(f"its format {version} needs a newer release")
        table = decode_table(data)
        options = dict(data["settings"])
        options["earlier"] = [
            SourceTask(task["name"], decode_table(task)) for task in data.get("earlier", ())
        ]
        if version == 3:  # it accepted a `read_as` for a target, which had no effect
            targets = {*options["maximize"], *options["minimize"], *options["match"]}
            options["read_as"] = {
                name: kind for name, kind in options["read_as"].items() if name not in targets
            }
        lacks_knowledge = options["knowledge"] is None and knowledge is None
    except (KeyError, TypeError, ValueError, ArithmeticError, RecursionError) as error:
        raise InputError(f"{path} is not a saved campaign that can be read: {error}.") from error
    if lacks_knowledge:
        raise InputError(f"The knowledge of {path} had Python objects. Pass knowledge= again.")
    if knowledge is not None:
        options["knowledge"] = list(knowledge)
    settings = Settings.read(None, **options)
    if "roles" in data:
        return _parse_with_saved_roles(table, settings, data["roles"], path)
    try:
        parsed = parse_campaign_table(table, settings)
        if version > 2 or not parsed.roles.substances:
            return parsed, settings
        cause = f"Columns {list(parsed.roles.substances)} could be read as substances."
    except InputError as error:
        cause = str(error)
    _warn_of_kept_roles(path, cause)
    if version == 3:  # it read an alloy that is named by weight in atomic amounts
        kinds = {
            name: infer_column_kind(name, Column(cells)) for name, cells in table.frame.items()
        }
        formulas = {name: kind for name, kind in kinds.items() if kind == "formula"}
        formula_settings = replace(settings, read_as=formulas | settings.read_as)
        with suppress(InputError):
            return parse_campaign_table(table, formula_settings), formula_settings
    return _parse_without_substances(table, settings)


def _warn_of_kept_roles(path: str | PathLike[str], cause: str) -> None:
    message = f"{path} keeps the features that it was saved with, but check them. {cause}"
    warnings.warn(message, InputWarning, skip_file_prefixes=(str(Path(__file__).parent),))


def _parse_with_saved_roles(
    table: RawTable, settings: Settings, roles: Mapping[str, Any], path: str | PathLike[str]
) -> tuple[ParsedTable, Settings]:
    """Parse the table. If its inferred roles differ from `roles`, pin those in the settings."""
    features = roles["features"]
    substances = roles.get("substances", {})
    try:
        parsed = parse_campaign_table(table, settings)
        if (parsed.roles.features, parsed.roles.substances) == (features, substances):
            return parsed, settings
        cause = (
            f"They are {features}. A new campaign on this table would use "
            f"{parsed.roles.features}, with the substances {parsed.roles.substances}."
        )
    except InputError as error:
        cause = str(error)
    _warn_of_kept_roles(path, cause)
    numeric = roles.get("numeric")
    if numeric is None:  # format 1 read no unit but %
        columns = {name: Column(table.frame[name]) for name in features}
        numeric = [
            name for name, column in columns.items() if column.is_numeric and column.unit in "%"
        ]
    read_as = {name: substances.get(name, "category") for name in features if name not in numeric}
    settings = replace(settings, features=features, read_as=read_as)
    # A `Categorical` keeps levels apart that differ only in case, as format 1 did.
    categories = [name for name, kind in read_as.items() if kind == "category"]
    table = replace(table, frame=table.frame.astype(dict.fromkeys(categories, "category")))
    return parse_campaign_table(table, settings), settings


def _parse_without_substances(table: RawTable, settings: Settings) -> tuple[ParsedTable, Settings]:
    """Read formulas and SMILES as format 2 did: as identifiers if unique, or else as categories."""
    columns = {name: Column(cells) for name, cells in table.frame.items()}
    names = [
        name for name, column in columns.items() if infer_column_kind(name, column) != "category"
    ]
    names = [name for name in {*names, *settings.read_as} if name not in settings.ignore]
    category_settings = replace(settings, read_as=dict.fromkeys(names, "category"))
    parsed = parse_campaign_table(table, category_settings)
    if not (settings.features or settings.feature_sets or settings.ranges):
        identifiers = [
            name for name in names if classify_metadata_column(name, columns[name], None)
        ]
        features = parsed.roles.features
        others = parsed.values[[name for name in features if name not in identifiers]]
        design_count = len(parsed.values[features].drop_duplicates())
        if others.shape[1] and len(others.drop_duplicates()) == design_count:
            read_as = {name: "category" for name in names if name not in identifiers}
            settings = replace(settings, ignore=settings.ignore + identifiers, read_as=read_as)
            return parse_campaign_table(table, settings), settings
    return parsed, category_settings
