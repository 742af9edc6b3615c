"""Every built-in quantity, each in one declaration. A formula can use those above it.

u is a client's update after training, M its mask, Δ = αM∘u what it sends before noise, and A
the cohort's ΣΔ/P. "mean" is over all N clients. r is one fixed unit vector, drawn from the seed:
a linear identity between vectors holds along it, and a broken one almost surely does not.
γ_q = Π_{k>q} (1 − λη_l·gate_k), and h = mean Σ_q γ_q ∇f_i(x + u_q).
"""

from functools import partial

from fedbound.sim.measure.quantity import Detail, Quantity

_POPULATION = Detail.OBJECTIVE | Detail.POPULATION
_CONVERGENCE, _PRIVACY, _COHORT, _EVERYONE = (
    "1_convergence",
    "2_privacy",
    "3_cohort",
    "4_population",
)

_first = partial(Quantity, noisy=False, in_every_run=True)
_round = _first
_objective = partial(_first, detail=Detail.OBJECTIVE)
_optimum = partial(Quantity, noisy=False, detail=Detail.OBJECTIVE)
_everyone = partial(_first, detail=_POPULATION)
_cause = partial(Quantity, noisy=False, detail=_POPULATION | Detail.CAUSES)
_path = partial(_first, detail=_POPULATION | Detail.PATH)
_client = partial(_first, table="clients")
_traced = partial(_client, detail=Detail.STEPS)
_step = partial(_traced, table="steps")
_vector = partial(Quantity, noisy=False, detail=Detail.VECTORS)

# fmt: off
_DECLARED = [
    _round("cohort_size", "the realised cohort size",
           lambda v: v.present.sum(1), kind="count", chart=_COHORT),
    _round("clip_fraction", "the share of the cohort that was clipped; 0 if it is empty",
           lambda v: v.count(v.cohort["alpha"] < 1).double() / v.cohort_size.clamp(min=1),
           chart=_COHORT),
    _round("discarded_count", "the cohort's updates that were not finite, and so counted as zero",
           lambda v: v.count(v.cohort["discarded"]), kind="count", chart=_COHORT),
    _round("aggregate_norm", "‖A‖", lambda v: v.norm(v.aggregate), size=lambda z: z.mean_slip),
    _round("noise_norm", "the norm of the noise in the sum over P",
           lambda v: v.norm(v.noise), noisy=True, chart=_PRIVACY),
    _round("step_norm", "‖x_{t+1} − x_t‖",
           lambda v: v.norm(v.next_x - v.x), noisy=True, size=lambda z: z.position),
    _round("model_norm", "‖x_t‖", lambda v: v.norm(v.x)),

    _objective("loss", "f(x_t), at the round's start",
               lambda v: v.before.loss, size=lambda z: z.loss, chart=_CONVERGENCE),
    _objective("next_loss", "f(x_{t+1})",
               lambda v: v.after.loss, noisy=True, size=lambda z: z.loss),
    _objective("grad_norm", "‖∇f(x_t)‖",
               lambda v: v.norm(v.gradient), size=lambda z: z.gradient, chart=_CONVERGENCE),
    _objective("grad_change", "‖∇f(x_{t+1}) − ∇f(x_t)‖",
               lambda v: v.norm(v.after.gradient - v.gradient),
               noisy=True, size=lambda z: z.gradient),
    _objective("cohort_alignment", "⟨∇f, A⟩",
               lambda v: v.dot(v.gradient, v.aggregate), size=lambda z: z.gradient * z.sent),
    _objective("unmasked_alignment", "⟨∇f, Σ αu/P⟩ over the cohort",
               lambda v: v.dot(v.gradient, v.unmasked), size=lambda z: z.tau * z.product),
    _objective("unmasked_norm", "‖Σ αu/P‖ over the cohort",
               lambda v: v.norm(v.unmasked), size=lambda z: z.tau * z.gradient),
    _optimum("distance", "‖x_t − x*‖, for an objective with a known global minimiser x*",
             lambda v: v.distance_of(v.x), size=lambda z: z.journey),
    _optimum("next_distance", "‖x_{t+1} − x*‖",
             lambda v: v.distance_of(v.next_x), noisy=True, size=lambda z: z.journey),
    _optimum("gap", "f(x_t) − f(x*)", lambda v: v.gap_of(v.before), size=lambda z: z.gap),
    _optimum("next_gap", "f(x_{t+1}) − f(x*)",
             lambda v: v.gap_of(v.after), noisy=True, size=lambda z: z.gap),
    _objective("loss_scale", "the size of the terms summed in f, which sets its rounding",
               lambda v: v.before.loss_scale.maximum(v.after.loss_scale), noisy=True),
    _objective("grad_scale", "the same for ∇f", lambda v: v.before.grad_scale),

    _everyone("alpha_mean", "ᾱ = mean α_i", lambda v: v.all.average(v.all.each["alpha"]),
              chart=_EVERYONE),
    _everyone("alpha_spread", "α̃ = mean abs(α_i − ᾱ)",
              lambda v: v.all.average(v.all.deviation.abs()),
              size=lambda z: z.values["alpha_mean"], chart=_EVERYONE),
    _everyone("alpha_mean_expected",
              "E[ᾱ given x_t], or an unbiased estimate independent of the round",
              lambda v: v.all.expected.alpha),
    _everyone("drift", "mean ‖u‖²", lambda v: v.all.mean["step_drift"][:, -1],
              size=lambda z: z.slip * z.values["drift"] ** 0.5, chart=_EVERYONE),
    _everyone("bias_sq",
              "‖b‖² for b = E[mean Δ]/τ + ∇f, or an unbiased estimate, which can be negative",
              lambda v: v.dot(v.all.expected.update / v.now.tau + v.gradient, v.all.expected.bias),
              size=lambda z: z.product, chart=_EVERYONE),
    _everyone("variance", "‖A − E[mean Δ]‖², or an unbiased estimate of its expectation",
              lambda v: v.norm(v.aggregate - v.all.expected.update) ** 2 + v.all.expected.variance,
              size=lambda z: z.sent**2, chart=_EVERYONE),
    _everyone("mean_update_norm", "‖mean Δ‖",
              lambda v: v.norm(v.all.mean["update"]), size=lambda z: z.mean_slip),
    _everyone("mean_sent_norm", "mean ‖Δ‖",
              lambda v: v.all.average(v.all.each["alpha"] * v.all.each["masked_norm"]),
              size=lambda z: z.mean_slip),
    _everyone("uneven_alignment", "⟨∇f, mean (α_i − ᾱ) M∘u⟩",
              lambda v: v.all.average(v.all.deviation * v.all.each["alignment"]),
              size=lambda z: z.tau * z.product),
    _everyone("even_alignment", "⟨∇f, mean ᾱ M∘u⟩",
              lambda v: v.alpha_mean * v.all.average(v.all.each["alignment"]),
              size=lambda z: z.tau * z.product),
    _everyone("spread_alignment", "⟨∇f, mean abs(α_i − ᾱ) M∘u⟩",
              lambda v: v.all.by_spread("alignment"), size=lambda z: z.tau * z.product),
    _everyone("spread_gradient_alignment",
              "⟨∇f, mean abs(α_i − ᾱ) g_i⟩, with g_i averaged over steps",
              lambda v: v.all.by_spread("gradient_alignment"), size=lambda z: z.product),
    _everyone("population_max_grad_norm", "the largest ‖g‖ of any client and step",
              lambda v: v.all.each["max_grad_norm"].amax(1)),

    _cause("clip_bias",
           "⟨b, E mean (Δ − M∘u)/τ⟩, estimated like bias_sq, which the four add up to",
           lambda v: v.all.bias_share(v.all.mean["update"] - v.all.mean["masked"]),
           size=lambda z: z.product),
    _cause("mask_bias", "⟨b, E mean (M∘u − u)/τ⟩",
           lambda v: v.all.bias_share(v.all.mean["masked"] - v.all.mean["raw"]),
           size=lambda z: z.product),
    _cause("blur_bias", "⟨b, E mean (u + η_l Σ_q g_q)/τ⟩",
           lambda v: v.all.bias_share(v.all.mean["raw"] + v.all.descent), size=lambda z: z.product),
    _cause("drift_bias", "⟨b, ∇f − E mean Σ_q g_q/Q⟩",
           lambda v: v.all.bias_share(v.now.tau * v.gradient - v.all.descent),
           size=lambda z: z.product),
    _cause("noiseless_loss", "f(x_t + η_g A), where the round would end without its noise",
           lambda v: v.noiseless.loss, size=lambda z: z.loss),
    _cause("noiseless_slope", "⟨∇f(x_t + η_g A), the noise in the sum over P⟩",
           lambda v: v.dot(v.noiseless.gradient, v.noise),
           noisy=True, size=lambda z: z.gradient * z.values["noise_norm"]),

    _path("spread_own_alignment", "mean abs(α_i − ᾱ) ⟨∇f_i, g_i⟩",
          lambda v: v.all.by_spread("own_alignment"), size=lambda z: z.product),
    _path("path_norm", "‖h‖",
          lambda v: v.norm(v.all.mean["path"]), size=lambda z: z.s.Q * z.gradient),
    _path("path_error", "‖∇f − h/Q‖",
          lambda v: v.norm(v.gradient - v.all.mean["path"] / v.now.local_steps),
          size=lambda z: z.gradient),
    _path("path_reflection", "‖∇f + h/Q‖",
          lambda v: v.norm(v.gradient + v.all.mean["path"] / v.now.local_steps),
          size=lambda z: z.gradient),
    _path("noise_alignment", "⟨∇f, mean Σ_q γ_q (g_q − ∇f_i(x + u_q))⟩",
          lambda v: v.dot(v.gradient, v.all.mean["gradient_noise"]),
          size=lambda z: z.s.Q * z.product),
    _path("path_gap_sq", "mean Σ_q ‖∇f_i(x) − γ_q ∇f_i(x + u_q)‖²",
          lambda v: v.all.mean["path_gap_sq"], size=lambda z: z.s.Q * z.product),
    _path("path_drift_sq", "mean Σ_q ‖∇f_i(x) − ∇f_i(x + u_q)‖²",
          lambda v: v.all.mean["path_drift_sq"], size=lambda z: z.s.Q * z.product),
    _path("path_decay_sq", "mean Σ_q ‖(1 − γ_q) ∇f_i(x + u_q)‖²",
          lambda v: v.all.mean["path_decay_sq"], size=lambda z: z.s.Q * z.product),

    _round("model_along", "⟨x_t, r⟩",
           lambda v: v.dot(v.x, v.r), detail=Detail.STEPS, size=lambda z: z.position),

    # Computed as the clip computes its norm, so that β is exactly 1 if the mask drops nothing.
    _client("update_norm", "‖u‖",
            lambda v: v.clipped.norm_before if v.masked is v.update else v.safe_norm(v.update),
            size=lambda z: z.slip, chart=_COHORT, histogram=True),
    _client("masked_norm", "‖M∘u‖", lambda v: v.clipped.norm_before, size=lambda z: z.slip),
    _client("alpha", "α = min(1, S/‖M∘u‖), the factor applied",
            lambda v: v.clipped.alpha, chart=_COHORT),
    _client("beta", "β = ‖M∘u‖/‖u‖; 1 for a zero update",
            lambda v: (v.masked_norm / v.update_norm).where(v.update_norm > 0, 1), chart=_COHORT),
    _client("clip_gap", "max(0, ‖M∘u‖ − S)",
            lambda v: (v.masked_norm[..., None] - v.now.clip_norm)[..., 0].clamp(min=0),
            size=lambda z: z.values["masked_norm"], chart=_COHORT, histogram=True),
    _client("noise_error", "‖Δ + noise − M∘u‖²/d; empty with server noise",
            lambda v: v.error(), noisy=True, chart=_COHORT, histogram=True,
            size=lambda z: z.values["masked_norm"] * (z.values["noise_error"] / z.s.d) ** 0.5),
    _client("max_grad_norm", "the largest ‖g‖ of the client's Q steps",
            lambda v: v.trained.max_grad_norm, size=lambda z: z.gradient, chart=_COHORT),
    _client("discarded", "whether the update was not finite, and so counted as zero",
            lambda v: v.updates.discarded, kind="flag"),
    _traced("sent_norm", "‖Δ‖", lambda v: v.norm(v.sent),
            size=lambda z: z.values["alpha"] * z.slip),
    _traced("distortion", "‖Δ − u‖²", lambda v: v.norm(v.sent - v.update) ** 2,
            size=lambda z: z.values["update_norm"] * z.values["distortion"] ** 0.5),
    _traced("kept_share", "the smallest share of a tensor that M keeps", lambda v: v.least_kept()),
    _traced("update_along", "⟨u, r⟩", lambda v: v.dot(v.update, v.r), size=lambda z: z.local),

    _step("gate", "whether BLUR's gate is on; never for λ = 0, unless it is always on",
          lambda v: v.path.gates, kind="flag"),
    _step("offset_norm", "‖u_q‖, before the step", lambda v: v.path.lengths(v.path.points[:-1]),
          size=lambda z: z.slip * (z.values["offset_norm"] > 0)),
    _step("step_grad_norm", "‖g_q‖",
          lambda v: v.path.lengths(v.path.slopes), size=lambda z: z.gradient),
    _step("offset_along", "⟨u_q, r⟩", lambda v: v.along[..., :-1], size=lambda z: z.local),
    _step("next_offset_along", "⟨u_{q+1}, r⟩", lambda v: v.along[..., 1:], size=lambda z: z.local),
    _step("gradient_along", "⟨g_q, r⟩",
          lambda v: v.path.along(v.path.slopes, v.r), size=lambda z: z.values["max_grad_norm"]),
    _everyone("step_drift", "mean ‖u_{q+1}‖²", lambda v: v.all.mean["step_drift"], table="drift",
              size=lambda z: z.slip * z.values["step_drift"] ** 0.5),

    _vector("x", "x_t", lambda v: v.x),
    _vector("next_x", "x_{t+1}", lambda v: v.next_x, noisy=True, size=lambda z: z.position),
    _vector("x_star", "x*", lambda v: v.best and v.best.x.expand_as(v.x),
            detail=Detail.VECTORS | Detail.OBJECTIVE, size=lambda z: z.journey),
    _vector("gradient", "∇f(x_t)", lambda v: v.gradient,
            detail=Detail.VECTORS | Detail.OBJECTIVE, size=lambda z: z.gradient),
    _vector("next_gradient", "∇f(x_{t+1})", lambda v: v.after.gradient,
            detail=Detail.VECTORS | Detail.OBJECTIVE, noisy=True, size=lambda z: z.gradient),
    _vector("aggregate", "A, the cohort's ΣΔ/P", lambda v: v.aggregate, size=lambda z: z.mean_slip),
    _vector("released", "a, which is A with its noise",
            lambda v: v.aggregate + v.noise, noisy=True, size=lambda z: z.mean_slip),
    _vector("update", "u, the client's local change",
            lambda v: v.update, table="clients", size=lambda z: z.local + z.slip),
    _vector("sent", "Δ, its update as bounded",
            lambda v: v.sent, table="clients",
            size=lambda z: z.values["alpha"] * (z.local + z.slip)),
    _vector("iterate", "x + u_q, before the local step",
            lambda v: v.now.x[:, :, None] + v.path.offsets[:, :, :-1],
            table="steps", detail=Detail.VECTORS | Detail.STEPS, size=lambda z: z.local),
    _vector("local_gradient", "g_q, the gradient there", lambda v: v.path.gradients,
            table="steps", detail=Detail.VECTORS | Detail.STEPS, size=lambda z: z.gradient),
]
# fmt: on

OF_OPTIMUM = "distance", "next_distance", "gap", "next_gap", "x_star", "optimal_gradient"
QUANTITIES = {declared.name: declared for declared in _DECLARED if not declared.vector}
VECTORS = {declared.name: declared for declared in _DECLARED if declared.vector}
