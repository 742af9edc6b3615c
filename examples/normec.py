"""α-NormEC (Shulgin, Khirirat and Richtárik), which is not built in, and a lemma about it."""

from fedbound import Algorithm, ClientRule, Release, ServerRule, at_most, claim, theory

ALPHA, BETA = 1.0, 0.5


class Client(ClientRule):
    def init(self, x):
        return {"g": 0 * x}  # an estimate of this client's gradient

    def message(self, u, own, now):
        return -u / now.tau - own.g  # its error, which the core normalises

    def remember(self, sent, own, now):
        own.g += BETA * sent / now.clip_norm


class Server(ServerRule):
    def init(self, x):
        return {"g": 0 * x}

    def apply(self, x, a, own, now):
        own.g += BETA * a / now.clip_norm * now.cohort_size / now.clients
        return x - now.server_lr * own.g / own.g.norm().clamp(min=1e-30)


release = Release(bound="normalize", offset=ALPHA)
normec = Algorithm(client=Client(), release=release, server=Server(), name="α-NormEC")
everyone = theory.Assumption("all clients, one step each", lambda s: (s.P, s.Q) == (s.N, 1))
AS_IN_THE_PAPER = [everyone, theory.FIXED_SIZE, theory.EXACT_GRADIENTS, theory.NO_MASK]


@claim("normec-error", per="client", algorithm=normec, assumes=AS_IN_THE_PAPER)
def error(m, s):
    """‖∇f_i(x_t) − g_i‖ ≤ R, the largest at the start, if η_g·L ≤ βR/(α + R) and β ≤ α"""
    errors = (m.local_gradient - m.client_g).norm()
    R = errors[:, :1].max(2, keepdims=True)
    return at_most(errors, R, where=s.eta_g * s.L <= BETA * R / (ALPHA + R))
