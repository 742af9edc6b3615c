"""The command line. Exit status: 0 as expected, 1 a finding, 2 bad input, 3 our own fault."""

import os
import shlex
import signal
import sys
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from enum import StrEnum
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import typer

from fedbound import _api, _audit, _forecast, _privacy, _prove, _sweep, _worst
from fedbound._process import tune_process
from fedbound._streams import protect_streams
from fedbound.checks.judging.claim import Claim
from fedbound.checks.judging.results import Verdicts
from fedbound.checks.papers import FIRST_PAPER
from fedbound.checks.selection import load_claims, select
from fedbound.sim.errors import InputError, Undeclared, located
from fedbound.sim.files.interrupts import on_stop
from fedbound.sim.files.lock import numbered_folder


class _App(typer.Typer):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Left to itself, Python would end any failure with status 1, which means a finding."""
        protect_streams()
        tune_process()
        try:
            return super().__call__(*args, **kwargs)
        except (InputError, OSError) as error:
            _complain(error)
            sys.exit(2)
        except Exception:
            traceback.print_exc()
            sys.exit(3)


app = _App(
    help="Runs the proofs of differentially private federated learning.",
    epilog="Exit status: 0 all is as expected, 1 a finding, 2 bad input, 3 an internal error.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

ClaimsFile = Annotated[Path | None, typer.Option(metavar="FILE.py", help="Use this file's claims.")]
Papers = Annotated[
    str | None,
    typer.Option(metavar="NAME,NAME", help="These papers, or all.", show_default=FIRST_PAPER),
]
Only = Annotated[str | None, typer.Option(metavar="ID,ID", help="Just these claims, of any paper.")]
Scheduler = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask cluster.")]
Delta = Annotated[float, typer.Option(metavar="D", help="The δ of every ε.")]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON.")]


class Sampling(StrEnum):
    poisson = "poisson"
    fixed = "fixed"


class Noise(StrEnum):
    independent = "independent"
    banded = "banded"
    blt = "blt"


def _correlation(metavar: str | None, help: str) -> Any:
    panel = "Correlated noise and limits on participation"
    return typer.Option(metavar=metavar, help=help, case_sensitive=False, rich_help_panel=panel)


NoiseKind = Annotated[Noise | None, _correlation(None, "How noise is correlated across rounds.")]
Bands = Annotated[int | None, _correlation("P", "The bands of banded noise.")]
Coefficients = Annotated[str | None, _correlation("C,C", "The first column of a Toeplitz matrix.")]
Buffers = Annotated[int | None, _correlation("M", "The buffers of BLT noise, by default 4.")]
Separation = Annotated[int | None, _correlation("B", "The least distance of a user's rounds.")]
Shape = Annotated[str | None, _correlation("SHAPE", "Likewise, such as linear or cosine.")]
Participations = Annotated[int | None, _correlation("K", "The most rounds of one user.")]


class Profile(StrEnum):
    quick = "quick"
    thorough = "thorough"


def _complain(error: Exception | str) -> None:
    """A key, a path or a user's own error can hold a line break, or a terminal's control code."""
    message = f"error: {error}"
    for line in message.split("\n") if isinstance(error, Undeclared) else [message]:
        print("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line), file=sys.stderr)


def _exit_for(verdicts: Verdicts) -> typer.Exit:
    """An error in a claim's own code is bad input, and no finding."""
    judged = [result for result in verdicts.claims if result.verdict != "error"]
    found = not verdicts.model_copy(update={"claims": judged}).ok
    return typer.Exit(1 if found else 0 if verdicts.ok else 2)


@contextmanager
def _bad_input_exits(when_stopped: str = "") -> Iterator[None]:
    """One line and status 2 for bad input; one line and 128 + its number for a signal to stop."""
    received: list[int] = []

    def stop(number: int) -> None:
        received.append(number)
        raise KeyboardInterrupt

    try:
        with on_stop(stop):
            yield
    except (InputError, OSError) as error:
        _complain(error)
        raise typer.Exit(2) from None
    except SystemExit as error:  # only a user's code asks for one, and its status would mislead
        _complain(located(error, traceback.extract_tb(error.__traceback__)[-1].filename))
        raise typer.Exit(2) from None
    except BaseException as error:
        # A library that is interrupted, as in its import, may raise an error of its own.
        if not received and not isinstance(error, KeyboardInterrupt):
            raise
        print(f"Stopped. {when_stopped}".strip(), file=sys.stderr)
        raise typer.Exit(128 + (received or [signal.SIGINT])[0]) from None


@contextmanager
def _no_stray_cache() -> Iterator[None]:
    """Hypothesis would leave one in the working directory."""
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.setdefault("HYPOTHESIS_STORAGE_DIRECTORY", scratch)
        yield


def _task(title: str, shown: bool = True) -> AbstractContextManager[None]:
    from fedbound._progress import task  # which `--version` should not wait for

    return task(title, shown)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"fedbound {version('fedbound')}")
        raise typer.Exit


def _folder(out: Path | None, command: str) -> AbstractContextManager[Path]:
    return nullcontext(out) if out else numbered_folder(f"fedbound-out/{command}")


def _numbers(text: str, flag: str) -> list[float]:
    try:
        return [float(value) for value in text.replace(",", " ").split()]
    except ValueError:
        raise InputError(f"{flag} is {text!r}. Give numbers, with commas between them.") from None


@app.callback()
def _before_any(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command()
def verify(
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="A new folder.", show_default="fedbound-out/verify-N"),
    ] = None,
    seed: Annotated[int, typer.Option(help="Fixes the search and the run.")] = 0,
    paper: Papers = None,
    only: Only = None,
    claims: ClaimsFile = None,
    profile: Annotated[
        Profile, typer.Option(case_sensitive=False, help="Thorough tries ten times the instances.")
    ] = Profile.quick,
    workers: Annotated[
        int | None,
        typer.Option(help="Processes to use.", show_default="one a core; 1 with --claims"),
    ] = None,
    scheduler: Scheduler = None,
) -> None:
    """Test a paper's claims by search, and write the report."""
    with _bad_input_exits(), _no_stray_cache(), _folder(out, "verify") as folder:
        verdicts = _api.verify(
            folder,
            claims=claims,
            paper=paper,
            only=only,
            seed=seed,
            profile=profile.value,
            workers=workers,
            scheduler=scheduler,
            progress=True,
        )
    from fedbound import _terminal
    from fedbound.analysis.wording import headline

    _terminal.show_verdicts(verdicts)
    for inner, on_run in verdicts.runs.items():
        _terminal.say("")
        _terminal.show_run(folder / inner)
        _terminal.say(f"On this run, {headline(on_run)}")
        _terminal.say(f"TensorBoard: tensorboard --host 127.0.0.1 --logdir {folder}")
    _terminal.say(f"Report: {folder / 'report.html'}")
    raise _exit_for(verdicts)


@app.command()
def run(
    config: Annotated[Path, typer.Argument(help="A TOML config.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder for the run.")],
    resume: Annotated[
        bool, typer.Option("--resume", help="Continue DIR's run, or extend it to more rounds.")
    ] = False,
) -> None:
    """Simulate a config, and write a run folder."""
    again = shlex.join(["fedbound", "run", str(config), "--out", str(out), "--resume"])
    with _bad_input_exits(f"To continue: {again}"):
        _api.run(config, out, progress=True, resume=resume)
    from fedbound import _terminal

    _terminal.show_run(out)


@app.command()
def sweep(
    config: Annotated[Path, typer.Argument(help="A TOML config with a sweep table.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder, or this sweep's own.")],
    workers: Annotated[
        int | None,
        typer.Option(metavar="N", help="Local processes.", show_default="one a GPU, or a core"),
    ] = None,
    scheduler: Scheduler = None,
) -> None:
    """Run a grid of configs, skipping what is finished. Exit 1 if a point failed."""
    with _bad_input_exits("The same command goes on from here."):
        rows = _sweep.sweep(config, out, workers=workers, scheduler=scheduler, progress=True)
    from fedbound import _terminal

    _terminal.show_sweep(out)
    raise typer.Exit(int((rows["error"] != "").any()))


@app.command()
def check(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run folder.")],
    claims: ClaimsFile = None,
    paper: Papers = None,
    only: Only = None,
) -> None:
    """Hold a run against a paper's claims, and write DIR/verdicts.json."""
    with _bad_input_exits(), _task("Checking"):
        verdicts = _api.check(folder, claims=claims, paper=paper, only=only)
    from fedbound import _terminal

    _terminal.show_verdicts(verdicts)
    _terminal.show_if_void(folder)
    raise _exit_for(verdicts)


@app.command()
def report(
    folders: Annotated[
        list[Path], typer.Argument(metavar="DIR...", help="Run, sweep or verify folders.")
    ],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The page.", show_default="DIR/report.html")
    ] = None,
    export: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Also save figures as PDF, tables as CSV.")
    ] = None,
) -> None:
    """Write one self-contained HTML report."""
    with _bad_input_exits(), _task("Writing the report"):
        page = _api.report(*folders, out=out, export=export)
    print(f"Report: {page}")


@app.command()
def release(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run folder with secret noise.")],
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="A new folder.")],
    also: Annotated[
        list[Path] | None,
        typer.Option(metavar="DIR", help="Another run on the same users, for the card's total ε."),
    ] = None,
) -> None:
    """Write what may be published of a run: the model, its preprocessing and its guarantee."""
    with _bad_input_exits():
        from fedbound import _terminal
        from fedbound.analysis.release import write_release

        guarantee = write_release(folder, out, also or ())
    _terminal.show_release(guarantee, out)


@app.command()
def forecast(
    config: Annotated[Path, typer.Argument(help="The pilot's data, and the full run's protocol.")],
    clients: Annotated[int, typer.Option(metavar="N", help="Users in the full data.")],
    epsilon: Annotated[
        str | None,
        typer.Option(metavar="E,E", help="The budgets.", show_default="its target_epsilon"),
    ] = None,
    recommend: Annotated[
        bool | None,
        typer.Option(help="Look for better settings.", show_default="unless nothing is written"),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="A new folder, for the plot and the configs.",
            show_default="fedbound-out/forecast-N; with --json, none",
        ),
    ] = None,
    json: Json = False,
) -> None:
    """Forecast a run on N users from a pilot of public or proxy data."""
    place = nullcontext(out) if json else _folder(out, "forecast")
    with _bad_input_exits(), place as folder:
        found = _forecast.forecast(
            config,
            clients=clients,
            epsilon=None if epsilon is None else _numbers(epsilon, "--epsilon"),
            recommend=folder is not None if recommend is None else recommend,
            out=folder,
            progress=not json,
        )
    if json:
        print(found.model_dump_json(indent=2))
    else:
        from fedbound import _terminal

        _terminal.show_forecast(found, folder)


@app.command("worst-case")
def worst_case(
    claim: Annotated[
        str | None, typer.Argument(help="Its id. A file with one claim needs none.")
    ] = None,
    claims: ClaimsFile = None,
    along: Annotated[
        str | None, typer.Option(metavar="NAME", help="Fit the growth along T, Q, P, sigma, ...")
    ] = None,
    values: Annotated[str | None, typer.Option(metavar="V,V", help="Of that setting.")] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A new folder for the instance and the plot.")
    ] = None,
    seed: Annotated[int, typer.Option(help="Fixes the search.")] = 0,
    profile: Annotated[
        Profile, typer.Option(case_sensitive=False, help="Thorough does ten times the work.")
    ] = Profile.quick,
    as_json: Json = False,
) -> None:
    """Find the largest LHS/RHS of a claim: the best constant that its bound could have."""
    with _bad_input_exits(), _no_stray_cache():
        chosen = _one_claim(claim, claims)
        points = None if values is None else _numbers(values, "--values")
        found = _worst.find_worst(
            chosen, claims, along, points, out, seed, profile.value, progress=not as_json
        )
    if as_json:
        return print(found.model_dump_json(indent=2))
    from fedbound import _terminal

    _terminal.show_worst_case(found, out)


@app.command()
def prove(
    claim: Annotated[
        str | None, typer.Argument(help="Its id. A file with one claim needs none.")
    ] = None,
    claims: ClaimsFile = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="A new folder.", show_default="fedbound-out/proof-N"),
    ] = None,
    sharpen: Annotated[
        bool, typer.Option("--sharpen", help="Also find smaller constants and a longer step.")
    ] = False,
    profile: Annotated[
        Profile, typer.Option(case_sensitive=False, help="Thorough goes on to longer runs.")
    ] = Profile.quick,
    as_json: Json = False,
) -> None:
    """Prove a claim by an exact certificate. Exit 0 only if all of it is proved."""
    with _bad_input_exits(), _no_stray_cache():
        chosen = _one_claim(claim, claims)
        with _folder(out, "proof") as folder, _task("Proving", not as_json):
            found = _prove.find_proof(chosen, claims, folder, sharpen, profile.value)
    if as_json:
        print(found.model_dump_json(indent=2))
    else:
        from fedbound import _terminal

        _terminal.show_proof(found, folder)
    raise typer.Exit(not found.proved)


def _one_claim(claim: str | None, claims: Path | None) -> Claim:
    chosen = select(load_claims(claims) if claims else None, [claim] if claim else None)
    if len(chosen) > 1:
        names = ", ".join(one.id for one in chosen)
        raise InputError(f"name one claim after the command's own name. The choices are {names}.")
    return chosen[0]


@app.command()
def replay(
    file: Annotated[Path, typer.Argument(help="A saved counterexample or certificate.")],
    claims: ClaimsFile = None,
    worked: Annotated[
        Path | None,
        typer.Option(metavar="STEM", help="Write the example, or the proof, to STEM.md and .tex."),
    ] = None,
) -> None:
    """Rerun a counterexample, or check a certificate without a solver. Exit 0 if it stands."""
    with _bad_input_exits(), _task("Replaying"):
        result = _api.replay(file, claims=claims, worked=worked)
    from fedbound import _terminal

    if file.suffix.lower() == ".json":
        _terminal.show_certificate(result)
        raise typer.Exit(result.verdict != "holds")
    _terminal.show_replay(result)
    raise typer.Exit({"refuted": 0, "error": 2}.get(result.verdict, 1))


@app.command()
def privacy(
    runs: Annotated[
        list[Path] | None, typer.Argument(metavar="[DIR]...", help="Runs on the same users.")
    ] = None,
    clients: Annotated[int | None, typer.Option(metavar="N", help="Users in all.")] = None,
    cohort_size: Annotated[
        int | None, typer.Option(metavar="P", help="Users in a round, on average.")
    ] = None,
    rounds: Annotated[int | None, typer.Option(metavar="T")] = None,
    delta: Annotated[
        float | None,
        typer.Option(metavar="D", help="The δ of every ε.", show_default="1e-5, or under 0.1/N"),
    ] = None,
    noise_multiplier: Annotated[
        float | None, typer.Option(metavar="Z", help="Find the ε of this noise.")
    ] = None,
    target_epsilon: Annotated[
        float | None, typer.Option(metavar="E", help="Find the least noise for this ε.")
    ] = None,
    sampling: Annotated[Sampling, typer.Option(case_sensitive=False)] = Sampling.poisson,
    client_state: Annotated[
        bool, typer.Option("--client-state", help="Clients keep state, as with error feedback.")
    ] = False,
    noise: NoiseKind = None,
    bands: Bands = None,
    noise_coefficients: Coefficients = None,
    buffers: Buffers = None,
    min_separation: Separation = None,
    max_participations: Participations = None,
    server_momentum: Annotated[
        float | None, _correlation("BETA", "The run's, for which a matrix is chosen.")
    ] = None,
    server_optimizer: Annotated[str | None, _correlation("NAME", "Likewise, such as adam.")] = None,
    server_lr_schedule: Shape = None,
    local_lr_schedule: Shape = None,
    clip_norm_schedule: Shape = None,
    json: Json = False,
) -> None:
    """Compute a run's ε from its noise, its noise from a target ε, or the total ε of runs."""
    with _bad_input_exits(), _task("Accounting", not json):
        guarantee = _privacy.privacy(
            *runs or (),
            clients=clients,
            cohort_size=cohort_size,
            rounds=rounds,
            delta=delta,
            noise_multiplier=noise_multiplier,
            target_epsilon=target_epsilon,
            sampling=sampling.value,
            client_state=client_state,
            noise=noise.value if noise else None,
            bands=bands,
            noise_coefficients=noise_coefficients,
            buffers=buffers,
            min_separation=min_separation,
            max_participations=max_participations,
            server_momentum=server_momentum,
            server_optimizer=server_optimizer,
            server_lr_schedule=server_lr_schedule,
            local_lr_schedule=local_lr_schedule,
            clip_norm_schedule=clip_norm_schedule,
        )
    if json:
        print(guarantee.model_dump_json(indent=2))
    else:
        from fedbound import _terminal

        if isinstance(guarantee, _privacy.RunPrivacy):
            for line in f"In total: {guarantee.in_words}", *guarantee.coverage:
                _terminal.say(line)
        else:
            _terminal.show_privacy(guarantee, clients or 1)


@app.command()
def audit(
    clip_norm: Annotated[float, typer.Option(metavar="S", help="The claimed clip norm.")],
    noise_multiplier: Annotated[
        float, typer.Option(metavar="Z", help="The claimed noise on the sum, over S.")
    ],
    mechanism: Annotated[
        str | None,
        typer.Option(
            metavar="FILE.py:NAME",
            help="Your function (updates, example_counts) -> mean, or a class of such objects.",
            show_default="the simulator's",
        ),
    ] = None,
    algorithm: Annotated[
        str | None,
        typer.Option(metavar="FILE.py:NAME", help="Your algorithm, or a config with its options."),
    ] = None,
    delta: Delta = 1e-5,
    trials: Annotated[
        int | None,
        typer.Option(help="For each of two inputs.", show_default="by the kind of audit"),
    ] = None,
    seed: Annotated[int, typer.Option(help="Fixes the simulator's draws.")] = 0,
    rounds: Annotated[
        int | None, typer.Option(metavar="T", help="Audit whole runs of so many rounds.")
    ] = None,
    clients: Annotated[
        int | None, typer.Option(metavar="N", help="Users in all, for a run's sampler.")
    ] = None,
    cohort_size: Annotated[
        int | None, typer.Option(metavar="P", help="Users in a round, for a run's sampler.")
    ] = None,
    noise: NoiseKind = None,
    bands: Bands = None,
    noise_coefficients: Coefficients = None,
    buffers: Buffers = None,
    min_separation: Separation = None,
    max_participations: Participations = None,
    json: Json = False,
) -> None:
    """Attack one release or a whole run, for a lower bound on ε. Exit 1 if that is a violation."""
    with _bad_input_exits(), _task("Auditing", not json):
        result = _audit.audit(
            mechanism,
            clip_norm=clip_norm,
            noise_multiplier=noise_multiplier,
            delta=delta,
            trials=trials,
            algorithm=algorithm,
            seed=seed,
            rounds=rounds,
            clients=clients,
            cohort_size=cohort_size,
            noise=noise.value if noise else None,
            bands=bands,
            noise_coefficients=noise_coefficients,
            buffers=buffers,
            min_separation=min_separation,
            max_participations=max_participations,
        )
    if json:
        print(result.model_dump_json(indent=2))
    else:
        from fedbound import _terminal

        _terminal.show_audit(result)
    raise typer.Exit(int(result.violated))
