/* Q-learning on the cliff as one would write it in plain C: a peer for learning.py. */
#include <stdint.h>

static uint64_t random_state = 1;

static double draw_uniform(void) {
    uint64_t z = (random_state += 0x9E3779B97F4A7C15u);
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9u;
    z = (z ^ (z >> 27)) * 0x94D049BB133111EBu;
    return (double)((z ^ (z >> 31)) >> 11) * 0x1p-53;
}

static int find_greedy_action(const double *row) {
    int greedy_action = 0;
    for (int action = 1; action < 4; action++)
        if (row[action] > row[greedy_action]) greedy_action = action;
    return greedy_action;
}

void run_q_learning(double (*q)[4], int64_t steps, double rate, double discount, double epsilon) {
    int state = 36;
    while (steps--) {
        int action = draw_uniform() < epsilon ? (int)(draw_uniform() * 4) : find_greedy_action(q[state]);
        int row = state / 12, column = state % 12;
        if (action == 0 && row > 0) row--;
        if (action == 1 && column < 11) column++;
        if (action == 2 && row < 3) row++;
        if (action == 3 && column > 0) column--;
        int next = row * 12 + column, has_fallen = next > 36 && next < 47;
        if (has_fallen) next = 36;
        double next_value = next == 47 ? 0 : q[next][find_greedy_action(q[next])];
        q[state][action] += rate * ((has_fallen ? -100 : -1) + discount * next_value - q[state][action]);
        state = next == 47 ? 36 : next;
    }
}
