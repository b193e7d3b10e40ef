import json

import gymnasium
import pytest

import plants
import qcontrol
from qcontrol.studies.ablation.agents import DEFAULT_BASE


def test_ablation_ranks_replay_first_on_cliff_walk():
    study = qcontrol.ablation("cliff-walk", seeds=5, episodes=1500)
    rows = study.to_dict()["agents"]
    assert study.optimum == -13
    assert [row["greedy_return"] for row in rows] == [-13] * 4
    assert rows[-1]["converged"] < min(row["converged"] for row in rows[:-1]) / 2
    assert study.best == "Double + n-step + replay"


def test_ablation_run_matches_train():
    study = qcontrol.ablation("grid-world", [DEFAULT_BASE], seeds=1, seed=3, episodes=200)
    (row,) = study.build_rows("QLearning")
    assert "one seed" in study.notes[0]
    expected = qcontrol.train(plants.GridWorld(), DEFAULT_BASE, episodes=200, seed=3)
    assert (row["seed"], row["steps"]) == (3, expected.steps)
    assert row["mean_return"] == pytest.approx(expected.curve.returns.mean())


def test_converged_is_checkpoint_after_last_suboptimal_policy():
    study = qcontrol.ablation("grid-world", [DEFAULT_BASE], seeds=1, episodes=200)
    returns = [
        qcontrol.train(plants.GridWorld(), DEFAULT_BASE, episodes=count).evaluate(episodes=1).mean
        for count in study.checkpoints
    ]
    last_suboptimal = max(index for index, value in enumerate(returns) if value < 3)
    assert study.build_rows("QLearning")[0]["converged"] == study.checkpoints[last_suboptimal + 1]


def test_converged_is_none_with_zero_learning_rate():
    agents = {"default": qcontrol.QLearning(), "frozen": qcontrol.QLearning(learning_rate=0)}
    study = qcontrol.ablation(plants.MountainCar(400), agents, seeds=1, steps=200_000)
    assert study.compute_metrics("frozen")["greedy_return"] == -400
    assert study.compute_metrics("frozen")["converged"] is None


def test_greedy_return_is_precise_with_short_noisy_episodes():
    # After 25 episodes most seeds still take the action with mean -0.1 and standard deviation 1.
    study = qcontrol.ablation("maximisation-bias", "q,epsilon=1", seeds=6, episodes=25)
    biased_returns = study.to_pandas().query("greedy_return != 0").greedy_return
    assert len(biased_returns) and biased_returns.between(-0.13, -0.07).all()


def test_sarsa_has_higher_online_return_but_suboptimal_policy_on_cliff_walk():
    study = qcontrol.ablation("cliff-walk", ["q", "sarsa", "sarsa,n_step=2"], seeds=5)
    assert list(study.runs) == ["QLearning", "Sarsa", "Sarsa n_step=2"]
    q_learning, sarsa = study.compute_metrics("QLearning"), study.compute_metrics("Sarsa")
    assert sarsa["final_return"] > q_learning["final_return"] + 10
    assert sarsa["converged"] is None


def test_settled_follows_epsilon_decay_in_sweep():
    sweep = [(0.1, 0.95, 0.995), (0.1, 0.95, 0.99)]
    study = qcontrol.ablation("grid-world", sweep=sweep, seeds=5, episodes=3000)
    slow_agent, fast_agent = study.agents.values()
    assert "episodes=598" in slow_agent and "episodes=298" in fast_agent
    slow_settling, fast_settling = (row["settled"] for row in study.to_dict()["agents"])
    assert 500 < slow_settling < 750 and 280 < fast_settling < 450


def test_ablation_counts_steps_and_escapes_agent_names_with_environment(tmp_path):
    agents = {"=<b>$\\x$": DEFAULT_BASE}
    environment = gymnasium.make("FrozenLake-v1")
    study = qcontrol.ablation(environment, agents, steps=500, seeds=2, workers=1)
    study.save(tmp_path)
    assert study.to_pandas().steps.tolist() == [500, 500]
    assert "'=<b>" in (tmp_path / "results.csv").read_text()
    assert "<b>$" not in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"agents": ["triple"]}, "`agents` accepts .* got 'triple'"),
        ({"agents": [qcontrol.PairedSweeps()]}, "must be a QLearning"),
        ({"agents": []}, "at least one"),
        ({"sweep": [(0.1, 0.9)]}, "a step size, a discount and a decay"),
        ({"sweep": [(0.1, 0.9, 1)]}, "below 1"),
        ({"steps": 5, "episodes": 5}, "not both"),
        ({"plant": "cliff"}, "cliff-walk"),
        ({"plant": plants.GridWorld("S..")}, "`steps` is required"),
        ({"agents": {"big": qcontrol.QLearning(replay=qcontrol.Replay(10**13))}}, "'big'.* GB"),
    ],
)
def test_ablation_rejects_invalid_options(options, message):
    with pytest.raises(qcontrol.InputError, match=message):
        qcontrol.ablation(**options)


def test_report_command_reproduces_ablation_command(run, tmp_path):
    original = run("study", "ablation", "--plant", "cliff-walk", "--seeds", 2, "--json")
    assert len(json.loads(original.stdout)["agents"]) == 4
    assert len((tmp_path / "out/ablation-cliff-walk/results.csv").read_text().splitlines()) == 9
    reloaded = run("study", "report", "out/ablation-cliff-walk", "--out", "copy", "--json")
    assert json.loads(reloaded.stdout) == json.loads(original.stdout)
    assert (tmp_path / "copy/report.html").exists()


def test_ablation_command_names_option_in_error(run):
    process = run("study", "ablation", "--agent", "triple")
    assert process.returncode == 2 and process.stderr.startswith("error: --agent accepts")
