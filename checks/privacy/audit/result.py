"""The outcome of an audit, as the API returns it and `--json` prints it."""

from pydantic import BaseModel


class Audit(BaseModel):
    """What an attack on one release proves. docs/audits.md describes each field."""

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
