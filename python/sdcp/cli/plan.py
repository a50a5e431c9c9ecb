"""`sdcp plan`: forecasts drafters needed, proposal length M and speed-up from measured costs."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from sdcp import process
from sdcp.cli import output
from sdcp.cli.flags import ENGINES, MODEL, AsJson, Target, given, settings_from, takes, with_target
from sdcp.errors import SdcpError
from sdcp.protocol.capacity import Costs, Curve, Forecast, forecast
from sdcp.protocol.codes import DEFAULT_M_MAX, M_LIMIT

_MOST_STREAMS = 4096
_MOST_MEASURED_STREAMS = 256
_MOST_ROWS = 1_000_000
_SHORTEST_PASS_MS = 0.001
_LONGEST_MS = 3_600_000
_MEASURING = ("target", "draft", *MODEL, "chat_template", *ENGINES)
# For checking the inputs that are given. The overhead's is also its default.
_STAND_INS = {"--pass": "1", "--draft-step": "1", "--acceptance": "1", "--overhead": "2"}


def _times(name: str, what: str) -> Any:
    text = f"{what}, by its rows: 1=20,8=22,64=40. A lone MS holds for any rows."
    return typer.Option(name, metavar="ROWS=MS,...", help=text, show_default=False)


@takes(*_MEASURING, "log_level", "config", "set")
def plan(
    ctx: typer.Context,
    model: Target = None,
    target_pass: Annotated[list[str] | None, _times("--pass", "A pass of the target")] = None,
    draft_step: Annotated[
        list[str] | None, _times("--draft-step", "A step of the draft model")
    ] = None,
    acceptance: Annotated[
        float | None,
        typer.Option(metavar="P", help="The chance that a token is accepted once reached."),
    ] = None,
    delay: Annotated[
        float, typer.Option(metavar="MS", help="The round trip from drafter to verifier.")
    ] = 0.0,
    overhead: Annotated[
        float | None,
        typer.Option(metavar="MS", help="A round's messages and log append; 2 with no MODEL."),
    ] = None,
    streams: Annotated[int, typer.Option(metavar="N", help="Requests at once on a verifier.")] = 1,
    m_max: Annotated[int, typer.Option(metavar="M", help="The longest proposal.")] = DEFAULT_M_MAX,
    context: Annotated[
        int, typer.Option(metavar="N", help="Tokens before the rows that are timed.")
    ] = 128,
    prompts: Annotated[
        Path | None, typer.Option(metavar="FILE", help="To measure acceptance on, one a line.")
    ] = None,
    as_json: AsJson = False,
    **flags: Any,
) -> int:
    """Say whether speculation pays, and with how many drafters.

    Given a MODEL and its --draft, it measures the costs that are not given.
    """
    flags = with_target(flags, model)
    measures = flags["target"] is not None
    inputs = {
        "--pass": ",".join(target_pass) if target_pass else None,
        "--draft-step": ",".join(draft_step) if draft_step else None,
        "--acceptance": acceptance,
        "--overhead": overhead,
        "--delay": delay,
    }
    known = {flag: str(value) for flag, value in inputs.items() if value is not None}
    wanted = [flag for flag in inputs if flag not in known]
    if not measures and (missing := [flag for flag in wanted if flag != "--overhead"]):
        ctx.fail(f"give {' and '.join(missing)}, or a MODEL and its --draft to measure")
    _check("--streams", streams, 1, _MOST_MEASURED_STREAMS if measures else _MOST_STREAMS)
    _check("--m-max", m_max, 1, M_LIMIT)
    _check("--context", context, 1, _MOST_ROWS)
    costs = _costs(_STAND_INS | known, streams)  # refuses bad flags before a model loads
    if not measures:
        if unused := given(flags, _MEASURING) + ["--prompts"] * (prompts is not None):
            raise SdcpError(f"{unused[0]} needs a MODEL to measure")
    elif prompts is not None and acceptance is not None:
        raise SdcpError("--prompts is for measuring the acceptance, so leave out --acceptance")
    elif wanted:
        from sdcp.cli.measuring import Workload, measure

        settings, workload = settings_from(flags, True), Workload(streams, m_max, context, prompts)
        if (number := process.run(measure(settings, workload, wanted, known))) is not None:
            return 128 + number
        costs = _costs(known, streams)
    found = forecast(costs, streams, m_max)
    notes = _notes(found, costs, streams, m_max)
    reuse = {}
    if measures:
        words = [f"{flag} {known[flag]}" for flag in inputs]
        reuse["flags"] = " ".join([*words, f"--streams {streams} --m-max {m_max}"])
    if as_json:
        output.write(json.dumps(asdict(found) | {"notes": notes} | reuse) + "\n")
    else:
        notes += [f"To plan again without measuring: sdcp plan {each}" for each in reuse.values()]
        output.write(_describe(found, streams) + "".join(f"{note}\n" for note in notes))
    return 0


def _costs(inputs: dict[str, str], streams: int) -> Costs:
    costs = Costs(
        _curve("--pass", inputs["--pass"], _SHORTEST_PASS_MS),
        _curve("--draft-step", inputs["--draft-step"], 0),
        _check("--acceptance", float(inputs["--acceptance"]), 0, 1),
        _check("--delay", float(inputs["--delay"]), 0, _LONGEST_MS) / 1000,
        _check("--overhead", float(inputs["--overhead"]), 0, _LONGEST_MS) / 1000,
    )
    if costs.pass_s.most_rows < 2 * streams:
        raise SdcpError(
            f"--pass needs a time for {2 * streams} rows or more: with --streams {streams}, "
            "that is the smallest pass that verifies a draft"
        )
    return costs


def _check(what: str, value: float, least: float, most: float) -> float:
    if not least <= value <= most:
        raise SdcpError(f"{what} must be from {least:,} to {most:,}, not {value}")
    return value


def _curve(flag: str, text: str, least_ms: float) -> Curve:
    entries = text.split(",")
    seconds: dict[int, float] = {}
    for entry in entries:
        left, equals, right = entry.rpartition("=")
        try:
            rows, ms = int(left) if equals else None, float(right)
        except ValueError:
            raise SdcpError(f"{flag} takes ROWS=MS, such as 8=21.5, not {entry!r}") from None
        _check(f"the milliseconds of {flag}", ms, least_ms, _LONGEST_MS)
        if rows is None:
            if len(entries) > 1:
                raise SdcpError(f"{flag} has several times, so {entry!r} needs its rows: ROWS=MS")
            return Curve(ms / 1000)
        _check(f"the rows of {flag}", rows, 1, _MOST_ROWS)
        if rows in seconds:
            raise SdcpError(f"{flag} has two times for {rows} rows")
        seconds[rows] = ms / 1000
    return Curve(seconds)


def _notes(found: Forecast, costs: Costs, streams: int, m_max: int) -> list[str]:
    notes = []
    for flag, curve, rows in (
        ("--pass", costs.pass_s, streams * (min(found.m + 1, m_max) + 1)),
        ("--draft-step", costs.draft_step_s, streams),
    ):
        if rows > curve.most_rows:
            notes.append(
                f"{flag} is taken to grow in proportion beyond its last time; "
                f"measuring {rows} rows may give a better plan."
            )
    if found.pays and not found.drafts_unasked:
        notes.append("The router drafts for so slim a gain only with always_speculate.")
    return notes


def _describe(found: Forecast, streams: int) -> str:
    if not found.pays:
        return (
            f"Speculation will not pay: at its best, with M = {found.m}, it gives "
            f"{found.speed_up:.2f} times the {found.alone_tokens_per_s:,.1f} tokens/s of a "
            "verifier alone.\n"
        )
    rows = [
        ["drafters per verifier", f"{found.drafters}, busy {found.drafter_busy:.0%} of the time"],
        ["M", f"{found.m}"],
        ["speed-up", f"{found.speed_up:.2f}"],
        ["a round", f"{found.tokens_per_round:.2f} tokens in {found.round_s * 1000:,.1f} ms"],
        ["tokens/s", f"{found.tokens_per_s:,.1f}, against {found.alone_tokens_per_s:,.1f} alone"],
    ]
    if streams > 1:
        rows.append(["tokens/s of a stream", f"{found.tokens_per_s / streams:,.1f}"])
    return output.table(rows)
