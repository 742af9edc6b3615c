"""A user's algorithm: in runs and sweeps, against a plain loop, and with each kind of mistake."""

import shutil
import textwrap

import numpy as np
import pandas as pd
import pytest
import tomli_w
import torch

import fedbound
from fedbound import Algorithm, ClientRule, Release, ServerRule
from fedbound.sim.measure.quantity import Detail

from builders import NORMEC, assert_refused, command, digits, prepared, records, separable
from stored_runs import assert_same_run, interrupted_after, summary

WEIGHTS, CENTERS = np.array([[1, 2.0], [3, 1], [0.5, 1]]), np.array([[3, 0.0], [-3, 1], [0, 4]])
HEADER = "import numpy as np, torch\nfrom fedbound import *\n"


def quadratic(algorithm, **keys):
    keys = {"rounds": 15, "local_lr": 0.1, "server_lr": 0.05, "replicates": 2} | keys
    return separable(
        WEIGHTS.tolist(), centers=CENTERS.tolist(), shape="quadratic", algorithm=algorithm, **keys
    )


def end(tables):
    return records(tables, Detail.BASIC)[-1].after.x


@pytest.mark.parametrize(
    "keys", [{}, {"engine": "loop"}, {"block_megabytes": 2e-5}, {"clip_norm": 3}]
)
def test_the_example_is_alpha_normec_as_its_poster_gives_it(keys):
    x, own, shared = np.ones(2), np.zeros((3, 2)), np.zeros(2)
    for _ in range(15):
        errors = WEIGHTS * (x - CENTERS) - own
        sent = errors / (1 + np.linalg.norm(errors, axis=1, keepdims=True))
        own, shared = own + 0.5 * sent, shared + 0.5 * sent.mean(0)
        x = x - 0.05 * shared / np.linalg.norm(shared)
    np.testing.assert_allclose(end(quadratic(f"{NORMEC}:normec", **keys)), [x, x], atol=1e-10)


def test_the_example_is_short_and_uses_public_names_only():
    lines = NORMEC.read_text(encoding="utf-8").splitlines()
    assert len(lines) <= 40
    assert [line.split()[1] for line in lines if "import " in line] == ["fedbound"]


class OwnScaffold(ClientRule):
    def init(self, x):
        return {"c": 0 * x}

    def direction(self, g, u, own, now):
        return g - own.c + now.server.c

    def message(self, u, own, now):
        change = -now.server.c - u / now.tau
        own.c += change
        return {"update": u, "change": change}


class OwnControl(ServerRule):
    def init(self, x):
        return {"c": 0 * x}

    def direction(self, a, own, now):
        own.c += now.released["change"] * now.cohort_size / now.clients
        return a


class OwnCount(ClientRule):
    def message(self, u, own, now):
        return {"update": u, "bit": 0.5 if u.norm() <= now.clip_norm else -0.5}


class OwnQuantile(ServerRule):
    def init(self, x):
        return {"log": 0.0}

    def clip_norm(self, usual, own, now):
        return usual * own.log.exp()

    def direction(self, a, own, now):
        own.log -= 0.2 * now.released["bit"][0]
        return a


class InNumpy(ClientRule):
    def direction(self, g, u, own, now):
        return np.asarray(g) + 2 * np.asarray(u)


@pytest.mark.parametrize("engine", ["batched", "loop"])
@pytest.mark.parametrize(
    ("own", "built_in"),
    [
        (
            Algorithm(
                client=OwnScaffold(), release={"change": Release(bound="none")}, server=OwnControl()
            ),
            {"control_variates": True},
        ),
        (
            Algorithm(
                client=OwnCount(),
                release={"bit": Release(norm=0.5, noise_multiplier=4)},
                server=OwnQuantile(),
            ),
            {"clip_quantile": 0.5, "count_noise": 2},
        ),
        (Algorithm(client=InNumpy()), {"blur": 2, "blur_gate": "always"}),
    ],
)
def test_a_built_in_can_be_rewritten_as_ones_own_and_combined(own, built_in, engine):
    keys = {"local_steps": 3, "noise_multiplier": 0.5, "cohort_size": 2, "sampling": "poisson"}
    keys |= {"server_momentum": 0.5, "engine": engine}
    if "clip_quantile" not in built_in:  # whose count comes after these, and a user's rule before
        keys |= {"error_feedback": True, "sparsity": 0.5}
    ours, theirs = end(quadratic(own, **keys)), end(quadratic(None, **keys | built_in))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-10)


def test_a_rule_sees_one_client_at_a_time_and_can_keep_notes_for_the_round():
    class Layers(ClientRule):
        def direction(self, g, u, own, now):
            own.seen = g if now.step == 0 else own.seen + g
            return g

        def message(self, u, own, now):
            return torch.cat([(p / p.abs().max()).flatten() for p in now.split(own.seen)])

    tables = quadratic(Algorithm(client=Layers()), tensor_sizes=[1, 1], local_steps=2, clip_norm=9)
    tables["objective"]["start"] = [1, 2]
    signs = np.sign([1, 2] - CENTERS).mean(0)
    assert next(prepared(tables).rounds()).aggregate[0].tolist() == pytest.approx(signs)


def test_a_run_resumes_only_with_the_same_algorithm_wherever_it_is(tmp_path):
    file = tmp_path / "mine.py"
    shutil.copy(NORMEC, file)
    keys = {"rounds": 5, "noise_multiplier": 1, "cohort_size": 2}
    with interrupted_after(2):
        fedbound.run(quadratic(f"{file}:normec", **keys), tmp_path / "a")
    for old, new in ("1.0, 0.5", "1.0, 0.4"), ("min=1e-30", "min=1e-31"):
        file.write_text(NORMEC.read_text().replace(old, new))
        with pytest.raises(fedbound.InputError, match=r"protocol.algorithm .* has changed"):
            fedbound.run(quadratic(f"{file}:normec", **keys), tmp_path / "a", resume=True)
    fedbound.run(quadratic(f"{NORMEC}:normec", **keys), tmp_path / "a", resume=True)
    assert_same_run(
        tmp_path / "a", fedbound.run(quadratic(f"{NORMEC}:normec", **keys), tmp_path / "b")
    )
    assert summary(tmp_path / "a")["algorithm"].startswith("α-NormEC ")


class Scaled(ServerRule):
    def __init__(self, factor):
        self.factor = factor

    def direction(self, a, own, now):
        return self.factor * a


def test_train_takes_an_algorithm_from_memory(tmp_path):
    rows = np.random.default_rng(0).normal(size=(40, 3)), np.arange(40) % 2, np.arange(40) // 4
    keys = {"rounds": 3, "cohort_size": 4, "local_lr": 1, "clip_norm": 1, "noise_multiplier": 1}
    own = fedbound.train(rows, algorithm=Algorithm(server=Scaled(2)), seed=0, out=tmp_path, **keys)
    plain = fedbound.train(rows, server_lr=2, seed=0, **keys)
    torch.testing.assert_close(own.model.state_dict(), plain.model.state_dict())
    assert own.privacy == plain.privacy
    assert "Scaled" in fedbound.report(tmp_path).read_text()


@pytest.mark.parametrize(
    "factor",
    [
        "1 - now.round / now.rounds",
        "1 / getattr(now, 'rounds')",
        "1 if now.round < 99 else 1 / now.rounds",
    ],
)
def test_a_run_whose_rule_reads_its_length_resumes_but_is_not_extended(factor, tmp_path):
    code = server(f"direction(self, a, own, now): return a * ({factor})")
    (tmp_path / "mine.py").write_text(HEADER + code)

    def run(rounds):
        tables = quadratic(f"{tmp_path}/mine.py:a", rounds=rounds, measure_every=0)
        return fedbound.run(tables, tmp_path / "run", resume=True)

    with interrupted_after(1):
        run(2)
    assert summary(run(2))["rounds_done"] == 2
    with pytest.raises(fedbound.InputError, match=r"reads now\.rounds"):
        run(3)


def test_a_rule_with_a_length_of_its_own_is_extended_and_can_set_the_clip_norm(tmp_path):
    class Falling(ServerRule):
        rounds = 4

        def clip_norm(self, usual, own, now):
            return usual * (1 - now.round / self.rounds)

    for rounds in 2, 4:
        tables = quadratic(Algorithm(server=Falling()), rounds=rounds, replicates=1, clip_norm=2)
        fedbound.run(tables, tmp_path, resume=True)
    assert pd.read_parquet(tmp_path / "rounds.parquet")["clip_norm"].tolist() == [2, 1.5, 1, 0.5]


class Roots(ClientRule):
    def __init__(self, spoilt):
        self.spoilt = spoilt

    def message(self, u, own, now):
        return {"update": u, "other": u} | {self.spoilt: u.sqrt()}


@pytest.mark.parametrize("spoilt", ["update", "other"])
def test_a_message_that_is_no_number_counts_as_discarded(spoilt):
    algorithm = Algorithm(client=Roots(spoilt), release={"other": Release()})
    tables = quadratic(algorithm, rounds=1, replicates=1)
    tables["objective"]["centers"] = [[2, 2], [2, 0], [3, 3]]  # the second's u has a negative entry
    (record,) = records(tables, Detail.BASIC)
    assert record.cohort.clients[record.measured["discarded"]].tolist() == [1]
    assert record.measured["discarded_count"].tolist() == [1]


@pytest.mark.parametrize("centers", [[[9, 9], [1e9, 1]], [[1e9, 1], [1e9, 1]]])
def test_the_data_cannot_choose_a_messages_length(centers):
    class Shares(ClientRule):
        def message(self, u, own, now):
            return {"update": u, "share": 1.0 if u.norm() > 1e6 else u}

    algorithm = Algorithm(client=Shares(), release={"share": Release()})
    tables = separable([[1, 1]] * 2, centers=centers, shape="quadratic", algorithm=algorithm)
    with pytest.raises(fedbound.InputError, match="`share` has 1 entries, but 2 on made-up data"):
        end(tables | {"block_megabytes": 1e-6})


def test_a_sweep_varies_the_algorithm_and_its_options(tmp_path):
    (tmp_path / "mine.py").write_text(
        HEADER
        + "def scaled(By=1):\n    class S(ServerRule):\n        def direction(self, a, own, now):\n"
        "            return By * a\n    return Algorithm(server=S())\n"
    )
    tables = quadratic(None, rounds=3, replicates=1)
    own = {"algorithm": "mine.py:scaled", "protocol.algorithm_options.By": [1, 2]}
    variants = {"file": own, "memory": {"algorithm": Algorithm(server=Scaled(2))}}
    variants["plain"] = {"server_lr": [0.05, 0.1], "server_lr_schedule": "constant"}
    own["algorithm"] = str(tmp_path / own["algorithm"])
    rows = fedbound.sweep(tables | {"sweep": {"variant": variants}}, tmp_path / "out", workers=1)
    once, twice = rows["final_loss"][:2]
    assert once != twice
    assert rows["protocol.algorithm_options.By"][:2].tolist() == [1, 2]
    assert rows["final_loss"].tolist() == pytest.approx([once, twice, twice, once, twice])
    assert rows["eq28_mean"].isna().all()
    assert fedbound.report(tmp_path / "out").exists()
    assert pd.read_parquet(tmp_path / "out" / "results.parquet")["error"].tolist() == [""] * 5


def client(hook, body, more=""):
    arguments = {"init": "x", "direction": "g, u, own, now"}.get(hook, "u, own, now")
    code = f"class C(ClientRule):\n    def {hook}(self, {arguments}):\n        {body}\n{more}"
    return f"{code}a = Algorithm(client=C())"


def server(method):
    return f"class S(ServerRule):\n    def {method}\na = Algorithm(server=S())"


MISTAKES = {
    "a = (": "SyntaxError",
    "a = 1 / 0": "line 3: ZeroDivisionError",
    "b = Algorithm()": "has no algorithm a. It defines: b",
    "def a(): return 3": "it gives a int",
    "def a(alpha): pass": "missing 1 required positional argument: 'alpha'",
    "a = Algorithm(client=ClientRule)": r"Write ClientRule()",
    "a = Algorithm(client=ServerRule())": "instance of ClientRule",
    "a = Algorithm(clients=ClientRule())": "unexpected keyword argument 'clients'",
    "a = Algorithm(release='clip')": "release should be a Release",
    "a = Algorithm(release=Release(bound='norm'))": "Use clip, normalize or none",
    "a = Algorithm(release=Release(norm=2))": "takes its norm and noise from the config",
    "a = Algorithm(release=Release(offset=-1))": "offset = -1",
    "a = Algorithm(release={'n': Release(norm=float('nan'))})": "norm = nan",
    "a = Algorithm(release={'n': Release()})": "no rule sends the message n",
    client("message", "return {'update': u, 'n': u if u.any() else 1}").replace(
        "C())", "C(), release={'n': Release()})"
    ): "`n` is empty, or changes its length",
    client("mesage", "return u"): "nothing calls C.mesage",
    client("finish", "return u"): "nothing calls C.finish",
    client("message", "u * 2"): "C.message should be a tensor or a number, but is None",
    client("message", "return u[:2]"): "should have shape (9,), but has (2,)",
    client("message", "return u + own.e"): "line 5: AttributeError",
    client("message", "return u * now.lr"): "no attribute 'lr'",
    client("message", "return {'update': u, 'n': 1}"): "Give each message a Release",
    client("direction", "return 'g'"): "C.direction returns should be a tensor",
    client("init", "return 0 * x"): "C.init should return a dict",
    client("remember", "return {'e': u}"): "should assign to `own`",
    client(
        "init", "return {'e': x}", "    def remember(self, s, own, now): own.e = s.sum()\n"
    ): "own.e after C.remember should have shape",
    server("apply(self, x): return x"): "takes 2 positional arguments but 5 were given",
    client("message", "return u + torch.randn(len(u))"): "draw random numbers",
    client("message", "return u * np.random.default_rng().random()"): "gave two results",
    client("message", "C.e = u + getattr(C, 'e', 0); return C.e"): "C.e has changed",
    client("message", "return u / float(u.any()) ** -1"): "line 5: ZeroDivisionError",
    client("message", "return u * u.topk(10).values[0]"): "a model with 9 parameters",
    client("message", "return u if now.round != 4 else u @ u @ u"): "line 5: RuntimeError",
    server("clip_norm(self, usual, own, now): return now.x"): "should return one number",
    server("direction(self, a, own, now): own.v = a; return a"): "Return it from init too",
    server("init(self, x): return {'lr': 1}"): "server_lr is already the name",
}


@pytest.mark.parametrize("code", MISTAKES, ids=MISTAKES.values())
def test_a_mistake_gets_one_message_that_names_it(code, tmp_path):
    (tmp_path / "mine.py").write_text(HEADER + textwrap.dedent(code))
    (tmp_path / "run.toml").write_text(tomli_w.dumps(digits(algorithm="mine.py:a", rounds=5)))
    result = command("run", tmp_path / "run.toml", "--out", tmp_path / "run")
    if "now.round" in code:  # which only the run itself reaches
        assert (result.exit_code, MISTAKES[code] in result.stderr.splitlines()[-1]) == (2, True)
    else:
        assert_refused(result, MISTAKES[code])
        assert not (tmp_path / "run").exists()
