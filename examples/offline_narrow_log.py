"""A narrow log, on which plain Q-learning fails and the conservative learners do not.

The log is simulated: the optimal policy on a slippery cliff, with 2% random actions.
"""

import numpy as np
import pandas as pd

import plants
import qcontrol

DISCOUNT = 0.99
cliff = plants.CliffWalk(slip=0.2)
best = qcontrol.solve(cliff, DISCOUNT)


def simulate_operator_log(seed, episodes=200):
    rng = np.random.default_rng(seed)
    environment = cliff.to_gymnasium()
    rows = []
    for _ in range(episodes):
        state, _ = environment.reset(seed=int(rng.integers(2**31)))
        terminated = False
        while not terminated:
            action = rng.integers(4) if rng.random() < 0.02 else best.policy(state)
            next_state, reward, terminated, _, _ = environment.step(action)
            rows.append((state, action, reward, next_state, terminated))
            state = next_state
    return pd.DataFrame(rows, columns=["state", "action", "reward", "next_state", "terminated"])


LEARNERS = {
    "plain Q-learning": {"method": "q", "only_tried": False},
    "Q-learning, tried actions only": {"method": "q"},
    "IQL": {"method": "iql"},
    "CQL": {"method": "cql"},
}

if __name__ == "__main__":
    logs = [simulate_operator_log(seed) for seed in range(10)]
    print(f"True value on 10 logs; the optimum is {best.value:.1f}.\n")
    print("| Learner | Mean | Worst |\n|---|--:|--:|")
    for name, settings in LEARNERS.items():
        results = [
            qcontrol.train_offline(log, plant=cliff, discount=DISCOUNT, **settings) for log in logs
        ]
        values = [best.evaluate(result.greedy) for result in results]
        print(f"| {name} | {np.mean(values):.1f} | {min(values):.1f} |")
    print(f"\n{results[0].summary()}")
