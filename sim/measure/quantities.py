"""The catalogue of what is measured: each quantity's table, its cost and its meaning.

u is a client's update after training, M its mask, Δ = αM∘u what it sends before noise, and A
the cohort's ΣΔ/P. "mean" is over all N clients. r is one fixed unit vector, drawn from the seed.
γ_q = Π_{k>q} (1 − λη_l·gate_k), and h = mean Σ_q γ_q ∇f_i(x + u_q).
"""

from collections.abc import Callable
from enum import Flag, auto
from typing import NamedTuple

from fedbound.sim.config.run import Config


class Detail(Flag):
    """Groups of quantities that cost extra work. BASIC ones are measured in every round."""

    BASIC = 0
    STEPS = auto()  # the cohort's local steps
    OBJECTIVE = auto()  # f and ∇f
    POPULATION = auto()  # a round's training of all N clients
    PATH = auto()  # exact gradients along their local paths
    CAUSES = auto()  # the bias by cause, and f where the round would end without its noise


def scheduled_detail(config: Config) -> Callable[[int], Detail]:
    """What a stored run measures in each round."""
    full = Detail.STEPS | Detail.OBJECTIVE | Detail.POPULATION | Detail.CAUSES
    if config.measure_path:
        full |= Detail.PATH
    every = config.measure_every
    return lambda t: full if every and t % every == 0 else Detail.BASIC


# Besides replicate and round, what indexes each table.
TABLES = {"rounds": (), "clients": ("client",), "steps": ("client", "step"), "drift": ("step",)}


class Quantity(NamedTuple):
    table: str
    detail: Detail
    meaning: str


def _group(table: str, detail: Detail, **meanings: str) -> dict[str, Quantity]:
    return {name: Quantity(table, detail, meaning) for name, meaning in meanings.items()}


_POPULATION = Detail.OBJECTIVE | Detail.POPULATION

QUANTITIES = {
    **_group(
        "rounds",
        Detail.BASIC,
        cohort_size="the realised cohort size",
        clip_fraction="the share of the cohort that was clipped; 0 if it is empty",
        discarded_count="the cohort's updates that were not finite, and so counted as zero",
        aggregate_norm="‖A‖",
        noise_norm="the norm of the noise in the sum over P",
        step_norm="‖x_{t+1} − x_t‖",
        model_norm="‖x_t‖",
    ),
    **_group(
        "rounds",
        Detail.OBJECTIVE,
        loss="f(x_t), at the round's start",
        next_loss="f(x_{t+1})",
        grad_norm="‖∇f(x_t)‖",
        grad_change="‖∇f(x_{t+1}) − ∇f(x_t)‖",
        cohort_alignment="⟨∇f, A⟩",
        unmasked_alignment="⟨∇f, Σ αu/P⟩ over the cohort",
        unmasked_norm="‖Σ αu/P‖ over the cohort",
        loss_scale="the size of the terms summed in f, which sets its rounding",
        grad_scale="the same for ∇f",
    ),
    **_group(
        "rounds",
        _POPULATION,
        alpha_mean="ᾱ = mean α_i",
        alpha_spread="α̃ = mean abs(α_i − ᾱ)",
        alpha_mean_expected="E[ᾱ given x_t], or an unbiased estimate independent of the round",
        drift="mean ‖u‖²",
        bias_sq="‖b‖² for b = E[mean Δ]/τ + ∇f, or an unbiased estimate, which can be negative",
        variance="‖A − E[mean Δ]‖², or an unbiased estimate of its expectation",
        mean_update_norm="‖mean Δ‖",
        mean_sent_norm="mean ‖Δ‖",
        uneven_alignment="⟨∇f, mean (α_i − ᾱ) M∘u⟩",
        even_alignment="⟨∇f, mean ᾱ M∘u⟩",
        spread_alignment="⟨∇f, mean abs(α_i − ᾱ) M∘u⟩",
        spread_gradient_alignment="⟨∇f, mean abs(α_i − ᾱ) g_i⟩, with g_i averaged over steps",
        population_max_grad_norm="the largest ‖g‖ of any client and step",
    ),
    **_group(
        "rounds",
        _POPULATION | Detail.CAUSES,
        clip_bias="⟨b, E mean (Δ − M∘u)/τ⟩, estimated like bias_sq, which the four add up to",
        mask_bias="⟨b, E mean (M∘u − u)/τ⟩",
        blur_bias="⟨b, E mean (u + η_l Σ_q g_q)/τ⟩",
        drift_bias="⟨b, ∇f − E mean Σ_q g_q/Q⟩",
        noiseless_loss="f(x_t + η_g A), where the round would end without its noise",
        noiseless_slope="⟨∇f(x_t + η_g A), the noise in the sum over P⟩",
    ),
    **_group(
        "rounds",
        _POPULATION | Detail.PATH,
        spread_own_alignment="mean abs(α_i − ᾱ) ⟨∇f_i, g_i⟩",
        path_norm="‖h‖",
        path_error="‖∇f − h/Q‖",
        path_reflection="‖∇f + h/Q‖",
        noise_alignment="⟨∇f, mean Σ_q γ_q (g_q − ∇f_i(x + u_q))⟩",
        path_gap_sq="mean Σ_q ‖∇f_i(x) − γ_q ∇f_i(x + u_q)‖²",
        path_drift_sq="mean Σ_q ‖∇f_i(x) − ∇f_i(x + u_q)‖²",
        path_decay_sq="mean Σ_q ‖(1 − γ_q) ∇f_i(x + u_q)‖²",
    ),
    **_group("rounds", Detail.STEPS, model_along="⟨x_t, r⟩"),
    **_group(
        "clients",
        Detail.BASIC,
        update_norm="‖u‖",
        masked_norm="‖M∘u‖",
        alpha="α = min(1, S/‖M∘u‖), the factor applied",
        beta="β = ‖M∘u‖/‖u‖; 1 for a zero update",
        clip_gap="max(0, ‖M∘u‖ − S)",
        noise_error="‖Δ + noise − M∘u‖²/d; empty with server noise",
        max_grad_norm="the largest ‖g‖ of the client's Q steps",
        discarded="whether the update was not finite, and so counted as zero",
    ),
    **_group(
        "clients",
        Detail.STEPS,
        sent_norm="‖Δ‖",
        distortion="‖Δ − u‖²",
        kept_share="the smallest share of a tensor that M keeps",
        update_along="⟨u, r⟩",
    ),
    **_group(
        "steps",
        Detail.STEPS,
        gate="whether BLUR's gate is on; never for λ = 0, unless it is always on",
        offset_norm="‖u_q‖, before the step",
        step_grad_norm="‖g_q‖",
        offset_along="⟨u_q, r⟩",
        next_offset_along="⟨u_{q+1}, r⟩",
        gradient_along="⟨g_q, r⟩",
    ),
    **_group("drift", _POPULATION, step_drift="mean ‖u_{q+1}‖²"),
}

# What a round's own privacy noise enters.
NOISY = frozenset(
    {"noise_error", "noise_norm", "step_norm", "next_loss", "grad_change", "noiseless_slope"}
)
