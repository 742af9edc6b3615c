"""The curvature that a run met, from how far f departed from its tangent in each round."""

from typing import NamedTuple

import pandas as pd

from fedbound.sim.measure.catalogue import QUANTITIES
from fedbound.sim.measure.quantity import Detail
from fedbound.theory import Setting

_CAUSES = {name for name, quantity in QUANTITIES.items() if Detail.CAUSES in quantity.detail}


class Curvature(NamedTuple):
    """Means along the run, and so no bounds."""

    L_f: float  # along the cohorts' updates
    H: float  # the Hessian's trace: d times the curvature along the noise


def has_causes(rounds: pd.DataFrame) -> bool:
    """False for a run that was stored before these were measured."""
    return set(rounds) >= _CAUSES and bool(rounds["noiseless_loss"].notna().all())


def second_order_costs(rounds: pd.DataFrame, s: Setting) -> tuple[pd.Series, pd.Series]:
    """What each measured round's update, and then its noise, added to f beyond the tangent."""
    tangent = rounds["loss"] + s.eta_g * rounds["cohort_alignment"]
    if has_causes(rounds):
        halfway = rounds["noiseless_loss"]
        along_noise = s.eta_g * rounds["noiseless_slope"]
        return halfway - tangent, rounds["next_loss"] - halfway - along_noise
    # Only their sum is known, and that up to ⟨∇f, noise⟩, whose mean is 0. Share it by length.
    update, noise = rounds["aggregate_norm"] ** 2, rounds["noise_norm"] ** 2
    per_length = ((rounds["next_loss"] - tangent) / (update + noise)).where(update + noise > 0, 0)
    return per_length * update, per_length * noise


def curvature(rounds: pd.DataFrame, s: Setting) -> Curvature:
    def along(costs: pd.Series, lengths: pd.Series) -> float:
        moved = s.eta_g**2 * (lengths**2).sum()
        return max(0.0, float(2 * costs.sum() / moved)) if moved else 0.0

    update, noise = second_order_costs(rounds, s)
    return Curvature(
        along(update, rounds["aggregate_norm"]), s.d * along(noise, rounds["noise_norm"])
    )
