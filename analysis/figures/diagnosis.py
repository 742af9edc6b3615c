"""The diagnosis as a figure and a table, and the sharper theorem beside it."""

import pandas as pd
from matplotlib.axes import Axes

from fedbound import theory
from fedbound.analysis.diagnosis import predictions
from fedbound.analysis.diagnosis.diagnose import NAMES, Diagnosis, diagnose
from fedbound.analysis.diagnosis.sharp import sharp, too_sparse
from fedbound.analysis.figures.convergence import TERM_COLORS
from fedbound.analysis.figures.illustration import Illustration
from fedbound.analysis.figures.plotting import BLUE, GREY, ORANGE, by_round, log_scale, two_panels
from fedbound.analysis.wording import number
from fedbound.sim.store.folder import RunFolder

_TITLE = "What holds the run back"
_METHODS = {
    "exact": "The parts are those of the exact prediction, and add up to E‖∇f‖².",
    "measured": (
        "The parts are estimates: the repaired theorem's terms, with the fall in f and the "
        "curvature that were measured in place of its worst cases."
    ),
    "rough": (
        "The parts are rough: this run was stored without the causes of its bias or the cost of "
        "its noise. Run it again to measure them."
    ),
}
_FORMS = {
    "explained": ("explains the run", "the first and last loss, the bias and the variance"),
    "without_last_loss": ("with f* for the last loss", "the first loss, the bias and the variance"),
    "apriori": ("a priori: predicts the run", "the first loss"),
}


def diagnosis_figure(run: RunFolder, s: theory.Setting) -> Illustration:
    found = diagnose(run, s)
    if found.method is None or found.total is None:
        return Illustration(_TITLE, None, found.sentence, finding=found.sentence)
    names = _in_order(found)
    table = pd.DataFrame(
        {
            "part": [_label(name, found) for name in names],
            "size": [(found.terms | found.bias_parts)[name] for name in names],
            **({"95% margin": [found.margins[name] for name in names]} if found.margins else {}),
            "share, %": [round(100 * found.share(name)) for name in names],
        }
    )
    with two_panels() as (figure, left, right):
        _bars(left, names, table)
        _course(right, run, found)
    caption = _METHODS[found.method]
    if found.method != "exact":
        caption += f" They add up to {sum(found.terms.values()) / found.total:.0%} of ‖∇f‖²."
    if (table["size"] < -0.005 * found.total).any():
        caption += " A part below 0 works against the others; for optimisation, f rose."
    if found.method != "exact" and (run.rounds["bias_sq"] < 0).any():
        caption += " The bias is not drawn in rounds where its unbiased estimate is below 0."
    if found.margins:
        caption += (
            " Whiskers are 95% intervals, and bands two standard errors, over the replicates."
        )
    return Illustration(_TITLE, figure, caption, table, finding=found.sentence)


def sharp_table(run: RunFolder, s: theory.Setting) -> list[Illustration]:
    """Nothing, if the run was not measured."""
    (table, terms, unmet), title = sharp(run, s), "The run explained, and predicted"
    if table.empty:
        return []
    if why := too_sparse(run):
        return [Illustration(title, None, why)]
    if "explained" in unmet:
        why = f"The sharper theorem does not apply: it {unmet['explained']}."
        return [Illustration(title, None, why)]
    last = table.iloc[-1]
    ratios = last / last["observed"]
    estimate = predictions.estimated(run) or run.config.measure_every > 1

    def said(form: str) -> str:
        times = f" ({number(ratios[form], 3)} times that)" if abs(ratios[form]) < 1e12 else ""
        return number(last[form], 3) + times

    finding = (
        f"Averaged over the run, ‖∇f‖² is {last['observed']:.3g}. Given the run's own last loss, "
        f"bias and variance, the sharper theorem {'estimates' if estimate else 'allows'} "
        f"{said('explained')}. "
    )
    if "apriori" in unmet:
        finding += f"It predicts nothing in advance: that {unmet['apriori']}."
    else:
        trivial = ", which is no better than G²" * bool(last["apriori"] >= s.G * s.G)
        finding += f"From the constants alone it predicts at most {said('apriori')}{trivial}."
    parts = (f"{name.replace('_', ' ')} {number(v, 3)}" for name, v in terms.items() if v)
    caption = (
        "The sharper theorem's bound on the mean of E‖∇f‖² over all rounds. Only its last form is "
        "known before the run. The first is the sum of its terms: "
        f"{', '.join(parts) or 'all are 0'}."
    )
    caption += " The cross term is of the bias and the gradient." * bool(terms["cross"])
    if predictions.estimated(run):
        caption += " No constant is proven for this model, so it takes the curvature that was met."
    if run.config.measure_every > 1:
        caption += " The means are over the measured rounds only."
    status = "is an estimate" if estimate else "applies"
    rows = [
        (*_FORMS[form], last.get(form), ratios.get(form), unmet.get(form, status))
        for form in _FORMS
    ]
    shown = pd.DataFrame(rows, columns=["form", "reads", "value", "over the observed", "status"])
    return [Illustration(title, None, caption, shown, table, finding)]


def _in_order(found: Diagnosis) -> list[str]:
    optimisation, bias, *others = found.terms
    return [optimisation, bias, *found.bias_parts, *others]


def _label(name: str, found: Diagnosis) -> str:
    return f"bias from {NAMES[name]}" if name in found.bias_parts else NAMES[name]


def _bars(panel: Axes, names: list[str], table: pd.DataFrame) -> None:
    bars = panel.barh(
        table["part"],
        table["size"],
        xerr=table.get("95% margin"),
        height=[0.75 if name in TERM_COLORS else 0.45 for name in names],
        color=[TERM_COLORS.get(name, (*ORANGE, 0.5)) for name in names],
    )
    panel.bar_label(bars, [f"{share}%" for share in table["share, %"]], padding=3)
    panel.axvline(0, color="black", lw=0.8)
    panel.invert_yaxis()
    panel.use_sticky_edges = False
    panel.margins(x=0.2)
    panel.grid(False, axis="y")
    panel.ticklabel_format(axis="x", scilimits=(-2, 4))
    panel.set(title="The parts of ‖∇f‖²", xlabel="mean over the shaded rounds", ylabel="cause")


def _course(panel: Axes, run: RunFolder, found: Diagnosis) -> None:
    rounds = predictions.measured_rows(run).assign(grad_sq=lambda rows: rows["grad_norm"] ** 2)
    if len(rounds):
        by_round(panel, rounds, "grad_sq", color=BLUE, label="observed ‖∇f‖²")
        if found.terms["bias"] > 1e-4 * (found.total or 0):
            by_round(panel, rounds, "bias_sq", color=ORANGE, ls="--", label="observed bias ‖b‖²")
    elif (predicted := predictions.exact(run).table) is not None:
        by_round(panel, predicted.iloc[:-1], "grad_sq", None, color="black", label="predicted")
    stretch = found.rounds.start + 0.5, found.rounds.stop + 0.5
    panel.axvspan(*stretch, color=GREY, alpha=0.15, lw=0, label="rounds diagnosed")
    panel.set(title="Round by round", ylabel="squared norm")
    log_scale(panel)
