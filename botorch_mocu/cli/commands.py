"""The commands and their options. Heavy imports wait until one runs, so that --help is quick."""

import io
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from botorch_mocu.cli.messages import print_message, report_errors, show_spinner
from botorch_mocu.cli.output import OutputFormat, print_result

if TYPE_CHECKING:
    from botorch_mocu.campaign import Campaign

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _create_column_option(help: str) -> Any:
    return typer.Option(metavar="COL", help=help)


TableFile = Annotated[
    Path, typer.Argument(help="CSV, TSV or xlsx. Empty target cells are not measured.")
]
Maximize = Annotated[
    list[str] | None, _create_column_option("A target to maximize; repeat for several.")
]
Minimize = Annotated[
    list[str] | None, _create_column_option("A target to minimize; repeat for several.")
]
Match = Annotated[
    list[str] | None,
    typer.Option(
        metavar="COL=VALUE", help="A target to bring to a value, or with LOW:HIGH into a window."
    ),
]
Features = Annotated[
    list[str] | None, _create_column_option("A column to use as a feature; repeat for each.")
]
Ignore = Annotated[
    list[str] | None, _create_column_option("A column that is never a feature; repeat for each.")
]
ReadAs = Annotated[
    list[str] | None,
    typer.Option(metavar="COL=KIND", help="Read a text column as formula, smiles or category."),
]
Earlier = Annotated[
    list[Path] | None, typer.Option(metavar="FILE", help="A related campaign; repeat for each.")
]
Contexts = Annotated[
    list[str] | None,
    _create_column_option("A feature, such as the substrate, whose values must all be served."),
]
Covariates = Annotated[
    list[str] | None,
    _create_column_option("A column, such as the day, that is modelled but never chosen."),
]
TargetFidelity = Annotated[
    list[str] | None,
    typer.Option(metavar="COL=VALUE", help="The source of results that the final choice is about."),
]
Cost = Annotated[str | None, _create_column_option("The column with each experiment's cost.")]
Id = Annotated[str | None, _create_column_option("The column that names the rows.")]
Sheet = Annotated[str | None, typer.Option(metavar="NAME", help="The worksheet to read.")]
Config = Annotated[Path | None, typer.Option(metavar="TOML", help="A file of further settings.")]
Output = Annotated[OutputFormat, typer.Option(help="How to print the result.")]
Seed = Annotated[int | None, typer.Option(min=0, help="Fixes every random choice.")]


def _parse_match(text: str) -> tuple[str, float | list[float]]:
    """Parse the value of `--match` into a column, and a number or `[low, high]`."""
    from botorch_mocu.exceptions import InputError

    column, _, value = text.rpartition("=")
    separators = "[,:]" if "[" in value else ":"
    try:
        numbers = [float(part) for part in re.split(separators, value.strip("[] "))]
    except ValueError:
        numbers = []
    if not column or len(numbers) not in (1, 2):
        raise InputError(f"--match takes COL=VALUE or COL=LOW:HIGH, got {text!r}.")
    return column.strip(), numbers if len(numbers) == 2 else numbers[0]


def _to_mapping(option: str, pairs: Iterable[tuple[str, Any]]) -> dict[str, Any] | None:
    """Collect the values of a repeated option by column, or return None if there are none."""
    from botorch_mocu.exceptions import InputError

    values: dict[str, Any] = {}
    for column, value in pairs:
        if values.setdefault(column, value) != value:
            raise InputError(f"{option} gives column {column!r} two values.")
    return values or None


def _build_campaign(command: typer.Context) -> Campaign:
    """Build the campaign from the options that the commands share."""
    from botorch_mocu.campaign import Campaign

    options = command.params
    settings = {
        name: options.get(name) or None
        for name in ("maximize", "minimize", "id", "ignore", "earlier", "cost", "sheet", "config")
    }
    settings["contexts"] = options.get("context") or None
    settings["covariates"] = options.get("covariate") or None
    fidelities = (text.partition("=")[::2] for text in options.get("target_fidelity") or ())
    settings["target_fidelity"] = _to_mapping("--target-fidelity", fidelities)
    kinds = (text.rpartition("=")[::2] for text in options["read_as"] or ())
    settings["read_as"] = _to_mapping("--read-as", kinds)
    settings["match"] = _to_mapping("--match", map(_parse_match, options.get("match") or ()))
    features = options["feature"] or None
    return Campaign(options["table"], features=features, seed=options["seed"], **settings)


def _print_campaign_result(
    campaign: Campaign, fields: dict[str, Any], output_format: OutputFormat, table_keys: list[str]
) -> None:
    from botorch_mocu.report.formatting import format_for_terminal

    if output_format is OutputFormat.table:
        fields = format_for_terminal(campaign, fields)
    print_result(fields, output_format, table_keys)


@app.callback()
def main() -> None:
    """Choose the experiments that best improve your final decision."""
    for stream in (sys.stdout, sys.stderr):  # any cell or column name must be printable
        if isinstance(stream, io.TextIOWrapper):  # a redirected one may have no encoding
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")


@app.command("suggest")
def suggest_experiments(
    command: typer.Context,
    table: TableFile,
    maximize: Maximize = None,
    minimize: Minimize = None,
    match: Match = None,
    n: Annotated[int, typer.Option("-n", min=1, help="How many experiments to suggest.")] = 1,
    id: Id = None,
    feature: Features = None,
    ignore: Ignore = None,
    read_as: ReadAs = None,
    earlier: Earlier = None,
    context: Contexts = None,
    covariate: Covariates = None,
    target_fidelity: TargetFidelity = None,
    cost: Cost = None,
    sheet: Sheet = None,
    config: Config = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Write a copy of the table, with them as pending."),
    ] = None,
    format: Output = OutputFormat.table,
    seed: Seed = None,
) -> None:
    """Suggest the rows to measure next."""
    with show_spinner("Choosing experiments"), report_errors():
        from botorch_mocu.report.export import write_suggestions
        from botorch_mocu.report.records import to_records
        from botorch_mocu.report.status import summarize_model

        campaign = _build_campaign(command)
        batch = campaign.ask(n)
        fields = {"suggestions": to_records(campaign, batch), **summarize_model(campaign)}
        if output is not None:
            write_suggestions(campaign, batch, table, output)
            print_message(
                f"Wrote {output}. Replace each 'pending' with its result, and run this on it."
            )
    if not campaign.has_model:
        print_message(
            "Too little is measured to predict, so these picks are spread over the table."
        )
    _print_campaign_result(campaign, fields, format, ["suggestions"])


@app.command("status")
def show_status(
    command: typer.Context,
    table: TableFile,
    maximize: Maximize = None,
    minimize: Minimize = None,
    match: Match = None,
    id: Id = None,
    feature: Features = None,
    ignore: Ignore = None,
    read_as: ReadAs = None,
    earlier: Earlier = None,
    context: Contexts = None,
    covariate: Covariates = None,
    target_fidelity: TargetFidelity = None,
    cost: Cost = None,
    sheet: Sheet = None,
    config: Config = None,
    format: Output = OutputFormat.table,
    seed: Seed = None,
) -> None:
    """Show the best design so far, and what the model expects is left to gain."""
    with show_spinner("Fitting the model"), report_errors():
        from botorch_mocu.report.answers import compose_answers
        from botorch_mocu.report.status import compute_status

        campaign = _build_campaign(command)
        status = compute_status(campaign)
        fields = status.to_dict() | {"answer": compose_answers(campaign, status)}
    table_keys = ["recommended", "recommended_without_suspects", "best_measured", "better_outside"]
    _print_campaign_result(campaign, fields, format, table_keys)


@app.command("predict")
def predict_rows(
    command: typer.Context,
    table: TableFile,
    maximize: Maximize = None,
    minimize: Minimize = None,
    match: Match = None,
    id: Id = None,
    feature: Features = None,
    ignore: Ignore = None,
    read_as: ReadAs = None,
    earlier: Earlier = None,
    context: Contexts = None,
    covariate: Covariates = None,
    target_fidelity: TargetFidelity = None,
    cost: Cost = None,
    sheet: Sheet = None,
    config: Config = None,
    format: Output = OutputFormat.table,
    seed: Seed = None,
) -> None:
    """Predict every row, with its 90% interval."""
    with show_spinner("Fitting the model"), report_errors():
        from botorch_mocu.report.status import predict_table, summarize_columns

        campaign = _build_campaign(command)
        fields = {"predictions": predict_table(campaign), **summarize_columns(campaign)}
    _print_campaign_result(campaign, fields, format, ["predictions"])


@app.command("report")
def write_report(
    command: typer.Context,
    table: TableFile,
    maximize: Maximize = None,
    minimize: Minimize = None,
    match: Match = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="The page to write.")] = Path(
        "report.html"
    ),
    id: Id = None,
    feature: Features = None,
    ignore: Ignore = None,
    read_as: ReadAs = None,
    earlier: Earlier = None,
    context: Contexts = None,
    covariate: Covariates = None,
    target_fidelity: TargetFidelity = None,
    cost: Cost = None,
    sheet: Sheet = None,
    config: Config = None,
    seed: Seed = None,
) -> None:
    """Write one self-contained HTML page, with plots."""
    with show_spinner("Writing the report"), report_errors():
        from botorch_mocu.report.page import REPORT_PREFIX, render_report
        from botorch_mocu.support.files import write_output

        page = render_report(_build_campaign(command), title=table.name)
        write_output(output, page, REPORT_PREFIX)
    print_message(f"Wrote {output}.")


@app.command("replay")
def replay_policies(
    command: typer.Context,
    table: TableFile,
    maximize: Maximize = None,
    minimize: Minimize = None,
    policy: Annotated[
        list[str] | None, typer.Option(help="mocu, ei or random; by default all.")
    ] = None,
    runs: Annotated[int, typer.Option(min=1, help="Campaigns for each policy.")] = 10,
    start: Annotated[int, typer.Option(min=1, help="Random designs to start from.")] = 5,
    steps: Annotated[int, typer.Option(min=1, help="Experiments in each campaign.")] = 20,
    jobs: Annotated[int, typer.Option(help="Processes to use, or -1 for all cores.")] = 1,
    checkpoint: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keep finished runs here, and resume.")
    ] = None,
    id: Id = None,
    feature: Features = None,
    ignore: Ignore = None,
    read_as: ReadAs = None,
    earlier: Earlier = None,
    sheet: Sheet = None,
    config: Config = None,
    format: Output = OutputFormat.table,
    seed: Seed = None,
) -> None:
    """Try policies on a table whose results are known."""
    with show_spinner("Replaying") as report_progress, report_errors():
        from botorch_mocu.campaign.replay import POLICIES, replay
        from botorch_mocu.cli.summary import summarize_replay
        from botorch_mocu.report.status import summarize_columns

        campaign = _build_campaign(command)
        history = replay(
            campaign,
            policy or POLICIES,
            runs,
            start,
            steps,
            report_progress,
            n_jobs=jobs,
            checkpoint=checkpoint,
        )
    fields = {"policies": summarize_replay(history), **summarize_columns(campaign)}
    print_result(fields, format, ["policies"])


@app.command("descriptors")
def search_descriptors(
    table: TableFile,
    target: Annotated[str, _create_column_option("The column to explain.")],
    n: Annotated[int, typer.Option("-n", min=1, help="How many descriptors to combine.")] = 2,
    feature: Features = None,
    ignore: Ignore = None,
    sheet: Sheet = None,
    unit: Annotated[
        list[str] | None, typer.Option(metavar="COL=UNIT", help="A column's unit; repeat for each.")
    ] = None,
    classify: Annotated[
        bool, typer.Option("--classify", help="The target has two classes.")
    ] = False,
    max_complexity: Annotated[
        int, typer.Option(min=0, help="The most operators in a descriptor.")
    ] = 8,
    time_limit: Annotated[float | None, typer.Option(help="Seconds to search for.")] = None,
    format: Output = OutputFormat.table,
    seed: Seed = None,
) -> None:
    """Search for formulas that explain a column. Ctrl-C keeps the best so far."""
    with report_errors():
        from botorch_mocu.cli import summary

        parsed, y = summary.read_descriptor_table(
            table, target, feature or [], ignore or [], classify, sheet
        )
        fields = summary.search_descriptors(
            parsed,
            y,
            has_named_features=bool(feature),
            n_descriptors=n,
            units={text.rpartition("=")[0] or text: text.rpartition("=")[2] for text in unit or []},
            max_complexity=max_complexity,
            time_limit=time_limit,
            random_state=seed or 0,
        )
    if format is OutputFormat.table:
        fields = summary.format_descriptors_for_terminal(fields)
    print_result(fields, format, ["front"])
