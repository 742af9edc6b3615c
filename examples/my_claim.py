"""Two claims of your own: `fedbound verify --claims examples/my_claim.py` refutes the second."""

from fedbound import at_most, claim, theory


@claim("update-length", per="client", assumes=[theory.BOUNDED_GRADIENT])
def update_length(m, s):
    """No update is longer than η_l·Q·G."""
    return at_most(m.update_norm, s.eta_l * s.Q * s.G)


@claim("descent", expectation=True, assumes=[theory.SMOOTH, theory.REPAIRED_STEP])
def descent(m, s):
    """With a small step, a round raises f on average by no more than the noise does."""
    noise = s.L * s.eta_g**2 * s.sigma**2 * s.S**2 * s.d / (2 * s.P**2)
    return at_most(m.next_loss - m.loss, noise)
