import numpy as np
import pandas as pd
import pytest

from qcontrol import InputError, train_offline


@pytest.fixture(scope="module")
def complete_log():
    """A slippery walk with an exit at each end, cut off after eight steps."""
    rng, rows = np.random.default_rng(0), []
    for episode in range(200):
        state = int(rng.integers(1, 7))
        for step in range(8):
            action = int(rng.integers(2))
            next_state = state + (2 * action - 1) * (1 if rng.random() < 0.9 else -1)
            is_terminated, reward = next_state in (0, 7), {0: 2.0, 7: 9.0}.get(next_state, -1.0)
            is_truncated = step == 7 and not is_terminated
            rows.append(
                (episode, step, state, action, reward, next_state, is_terminated, is_truncated)
            )
            state = next_state
            if is_terminated:
                break
    names = "episode step state action reward next_state terminated truncated"
    return pd.DataFrame(rows, columns=names.split())


@pytest.fixture(scope="module")
def log_without_next(complete_log):
    return complete_log.drop(columns="next_state")


def train_on(log, **options):
    return train_offline(log, discount=0.9, **options)


def assert_same_result(log, reference, **options):
    actual, expected = train_on(log, **options), train_on(reference)
    assert actual.q == pytest.approx(expected.q)
    assert actual.episodes == expected.episodes
    assert actual.estimated_value == pytest.approx(expected.estimated_value)


def shuffle_rows(log):
    return log.sample(frac=1, random_state=0).reset_index(drop=True)


def interleave_episodes(log, name):
    parallel = log.assign(**{name: log.episode % 4}, episode=log.episode // 4)
    return parallel.sort_values(["episode", "step"])


@pytest.mark.parametrize("name", ["t", "step_id", "steps", "step_num", "frame_index"])
def test_train_offline_sorts_by_conventional_step(log_without_next, name):
    assert_same_result(
        shuffle_rows(log_without_next.rename(columns={"step": name})), log_without_next
    )


@pytest.mark.parametrize(
    "transform",
    [
        lambda log: interleave_episodes(log, "env_id"),
        lambda log: interleave_episodes(log, "worker"),
        lambda log: log.rename(columns={"episode": "traj_id"}).sort_values("step"),
        lambda log: log.sort_values("step").drop(columns="step"),
        lambda log: log.assign(episode=log.episode % 100, seed=log.episode // 100),
        lambda log: log.assign(episode=log.episode % 100).drop(columns="step"),
        lambda log: log.drop(columns=["episode", "truncated"]),
        lambda log: log.assign(time=log.step // 3).drop(columns="step"),
        lambda log: log.assign(t=np.sin(log.index), eps=1 / (1 + log.index)).drop(columns="step"),
        lambda log: log.assign(steps=log.groupby("episode").step.transform("size"), step=None),
    ],
)
def test_train_offline_separates_episodes(log_without_next, transform):
    assert_same_result(transform(log_without_next), log_without_next)


def test_train_offline_accepts_named_columns(log_without_next):
    assert_same_result(
        interleave_episodes(log_without_next, "rig"), log_without_next, episode=["rig", "episode"]
    )
    assert_same_result(
        shuffle_rows(log_without_next.assign(t=log_without_next.step**1.5).drop(columns="step")),
        log_without_next,
        step="t",
    )


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda log: interleave_episodes(log, "rig"), "occurs twice"),
        (lambda log: shuffle_rows(log).drop(columns="episode"), "twice|out of order"),
        (lambda log: log[::-1].drop(columns="episode"), "out of order"),
        (lambda log: shuffle_rows(log).drop(columns="step"), "ends in that row"),
        (lambda log: shuffle_rows(log)[["episode", "state", "action", "reward"]], "scattered"),
        (lambda log: log.assign(episode=log.episode.where(log.index % 9 > 0)), "is empty"),
        (
            lambda log: log[["state", "action", "reward"]].assign(
                time=log.index // 3, rig=log.index % 3
            ),
            "for each 'rig'",
        ),
    ],
)
def test_train_offline_rejects_ambiguous_order(log_without_next, transform, message):
    with pytest.raises(InputError, match=f"({message}).*episode="):
        train_on(transform(log_without_next))


@pytest.mark.parametrize("name", ["next_obs", "new_state", "state_prime", "obsNext", "state_tp1"])
def test_train_offline_finds_conventional_next_state(complete_log, name):
    buffer = shuffle_rows(complete_log.drop(columns=["episode", "step"]))
    assert_same_result(buffer.rename(columns={"next_state": name}), buffer)


def test_train_offline_rejects_ambiguous_next_state(complete_log, log_without_next):
    with pytest.raises(InputError, match="next_observation="):
        train_on(
            complete_log.drop(columns=["episode", "step"]).rename(
                columns={"next_state": "next_pos"}
            )
        )
    with pytest.raises(InputError, match=r'next_observation="state2".*list it in'):
        train_on(log_without_next.assign(state2=log_without_next.index % 3))
    assert "not used: 'shift'." in train_on(complete_log.assign(shift=3)).summary()


@pytest.mark.parametrize("name", ["cost", "Loss", "penalty (EUR)"])
def test_train_offline_minimizes_cost(complete_log, name):
    costs = complete_log.assign(reward=-complete_log.reward).rename(columns={"reward": name})
    assert_same_result(costs, complete_log)
    with pytest.raises(InputError, match="To minimize it, pass `cost="):
        train_on(costs, reward=name)
    with pytest.raises(InputError, match="`cost=COLUMN`"):
        train_on(costs.assign(score=complete_log.reward))
    assert_same_result(costs.assign(score=complete_log.reward), complete_log, cost=name)


def test_train_offline_requires_option_for_nonpositive_penalty(complete_log):
    negative = complete_log.assign(reward=complete_log.reward - 9)
    penalties = negative.rename(columns={"reward": "penalty"})
    assert_same_result(penalties, negative, reward="penalty")
    with pytest.raises(InputError, match=r"reward=.*cost="):
        train_on(penalties)


@pytest.mark.parametrize(
    "name", ["is_terminated", "termination", "done_flag", "episode_done", "game_over"]
)
def test_train_offline_finds_conventional_termination(complete_log, name):
    assert_same_result(complete_log.rename(columns={"terminated": name}), complete_log)


def test_train_offline_inverts_not_done(complete_log):
    inverse = complete_log.assign(not_done=1 - complete_log.terminated).drop(columns="terminated")
    assert_same_result(inverse, complete_log)
    assert_same_result(inverse, complete_log, terminated="not_done")


@pytest.mark.parametrize("name", ["TimeLimit.truncated", "is_truncated", "trunc", "time_limit"])
def test_train_offline_finds_conventional_truncation(complete_log, name):
    done = complete_log.terminated | complete_log.truncated
    log = complete_log.assign(done=done, **{name: complete_log.truncated.where(done)})
    assert_same_result(log.drop(columns=["terminated", "truncated"]), complete_log)


def test_train_offline_rejects_unnamed_end_flag(complete_log):
    crashed = complete_log.rename(columns={"terminated": "crashed"})
    for log in (crashed, shuffle_rows(crashed).drop(columns=["episode", "step"])):
        with pytest.raises(InputError, match='terminated="crashed"'):
            train_on(log)
    assert_same_result(crashed, complete_log, terminated="crashed")
    nonterminating = complete_log.drop(columns="terminated")
    with pytest.raises(InputError, match="Rename it 'not_done'"):
        train_on(nonterminating.assign(mask=1 - complete_log.terminated))
    assert_same_result(nonterminating.assign(explored=complete_log.index % 2), nonterminating)


@pytest.mark.parametrize("dropped", [["next_state"], ["next_state", "episode", "step"], []])
@pytest.mark.parametrize("flagged", ["both", "step", "final"])
def test_train_offline_accepts_final_observation_row(complete_log, flagged, dropped):
    ends = complete_log[complete_log.terminated | complete_log.truncated]
    finals = ends.assign(state=ends.next_state, step=ends.step + 1)
    finals = finals.drop(columns=["action", "reward", "next_state"])
    if flagged == "step":
        finals = finals.drop(columns=["terminated", "truncated"])
    steps = (
        complete_log.assign(terminated=False, truncated=False)
        if flagged == "final"
        else complete_log
    )
    log = pd.concat([steps, finals]).sort_values(["episode", "step"])
    assert_same_result(log.drop(columns=dropped), complete_log)


def test_train_offline_rejects_empty_row_within_episode(log_without_next):
    is_within = log_without_next.index == log_without_next.index[log_without_next.step == 3][0] - 1
    with pytest.raises(InputError, match="empty"):
        train_on(
            log_without_next.assign(
                action=log_without_next.action.mask(is_within),
                reward=log_without_next.reward.mask(is_within),
            )
        )


def test_train_offline_fills_merged_episode_cells(log_without_next, tmp_path):
    merged = log_without_next.assign(
        episode=log_without_next.episode.where(log_without_next.step == 0)
    )
    merged.to_csv(tmp_path / "log.csv", index=False)
    assert_same_result(tmp_path / "log.csv", log_without_next)
