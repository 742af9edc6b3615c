"""The steps of the proof that are pure algebra, checked by running theory/ on sympy symbols."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial

import sympy

from fedbound import theory
from fedbound.checks.judging.results import Derivation

_NAMES = "N d T P Q eta_l eta_g S sigma lam L G sigma_l sigma_g"
_S = theory.Setting(**{name: sympy.Symbol(name, positive=True) for name in _NAMES.split()})
_GRAD_SQ, _ALPHA, _SPREAD, _PATH_SQ, _ROOM = sympy.symbols("g a b h r", nonnegative=True)


def _a1_is_one() -> bool:
    return all(sympy.expand(theory.eq17(replace(_S, Q=steps))) == 1 for steps in range(1, 17))


def eq25_implies_eq26(limit: sympy.Expr, spread: sympy.Expr | None = None) -> bool:
    """Whether Eq. 26 is at least Eq. 25 for every η_l up to `limit`."""
    s = replace(_S, eta_l=limit / (1 + _ROOM))
    shared = {"grad_sq": _GRAD_SQ, "alpha_mean": _ALPHA, "alpha_spread": spread}
    given_up = theory.eq26(s, **shared).total - theory.eq25(s, path_sq=_PATH_SQ, **shared).total
    return bool(sympy.factor(sympy.expand(given_up)).is_nonnegative)


def _eq26_is_eq27(spread: sympy.Expr | None) -> bool:
    """One round's slack in Eq. 26, times 4/c, is that round's share of the slack in Eq. 27."""
    rise, alphas = sympy.Symbol("rise"), {"alpha_mean": _ALPHA, "alpha_spread": spread}
    slack26 = theory.eq26(_S, grad_sq=_GRAD_SQ, **alphas).total - rise
    slack27 = theory.eq27(_S, loss_drop=-_S.T * rise, **alphas).total - _ALPHA * _GRAD_SQ
    return bool(sympy.expand(4 * slack26 / _S.c - slack27) == 0)


_LIMIT = 1 / (sympy.sqrt(60) * _S.Q * _S.L)
_FROM_25 = "Eq. 26 follows from Eq. 25 when η_l ≤ 1/(√60·Q·L)"
_FROM_26 = "Eq. 27 is Eq. 26, summed and rearranged"
_STEPS: dict[str, tuple[str, Callable[[], bool]]] = {
    "eq17": ("A₁ = 1 for every λη_l, for Q from 1 to 16", _a1_is_one),
    "eq26": (_FROM_25, partial(eq25_implies_eq26, _LIMIT)),
    "eq26-tilde": (_FROM_25, partial(eq25_implies_eq26, _LIMIT, _SPREAD)),
    "eq27": (_FROM_26, partial(_eq26_is_eq27, None)),
    "eq27-tilde": (_FROM_26, partial(_eq26_is_eq27, _SPREAD)),
}


def check_algebra(claim_ids: Collection[str]) -> list[Derivation]:
    return [
        Derivation(claim=claim, statement=statement, valid=check())
        for claim, (statement, check) in _STEPS.items()
        if claim in claim_ids
    ]
