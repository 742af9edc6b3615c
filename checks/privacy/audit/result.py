"""The outcome of an audit, as the API returns it and `--json` prints it."""

from typing import Literal

from pydantic import BaseModel


class Finding(BaseModel):
    """What one family of probes showed.

    Attributes:
        family: The family's name, as docs/privacy.md lists it.
        result: Whether its attacks beat the claim, or it could not be run.
        probe: The input of its strongest attack, or why it was skipped.
        planted_clients: The number of clients that this attack planted.
        hit_rate: A lower bound on how often it is right when it should raise the alarm.
        false_alarm_rate: An upper bound on how often it raises the alarm when it should not.
        allowed_hit_rate: The highest hit rate that the claim allows at that false-alarm rate.
    """

    family: str
    result: Literal["passed", "violated", "skipped"]
    probe: str
    planted_clients: int = 0
    hit_rate: float = 0
    false_alarm_rate: float = 0
    allowed_hit_rate: float = 0


class Audit(BaseModel):
    """What the attacks of `fedbound.audit` prove about one noisy aggregation, or a whole run.

    Attributes:
        epsilon_claimed: The ε that the claimed noise gives at `delta`.
        epsilon_lower: The lower bound on the true ε that the plain family of attacks proves.
        violated: Whether an attack beat the claim at any false-alarm rate. It can be true although
            `epsilon_lower` is below the claimed ε.
        noise_multiplier: The claimed noise on the sum, over the clip norm.
        delta: The δ of both ε.
        confidence: The probability with which all the bounds hold together.
        adjacency: How the two inputs that were told apart differ.
        accountant: The method by which the claimed ε was computed.
        trials: The number of outputs that were drawn for each of the two inputs.
        probe: The input of the attack that beat the claim, or else of the strongest plain attack.
        planted_clients: The number of clients that this attack planted.
        hit_rate: A lower bound on how often it is right when it should raise the alarm.
        false_alarm_rate: An upper bound on how often it raises the alarm when it should not.
        allowed_hit_rate: The highest hit rate that the claim allows at that false-alarm rate.
        resolution: The share of missing noise that so many trials would probably show.
        curve: The certified (false alarms, hits) of the best plain attacks on one client.
        notes: Probes that were skipped, and leaks that cannot be counted.
        families: Each family of probes, with its own result.
        rounds: The length of the run that was audited, or None for one release.
    """

    epsilon_claimed: float
    epsilon_lower: float
    violated: bool
    noise_multiplier: float
    delta: float
    confidence: float
    adjacency: str
    accountant: str
    trials: int
    probe: str
    planted_clients: int
    hit_rate: float
    false_alarm_rate: float
    allowed_hit_rate: float
    resolution: float
    curve: list[tuple[float, float]]
    notes: list[str] = []
    families: list[Finding] = []
    rounds: int | None = None
