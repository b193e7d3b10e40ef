/* Episodes of a PID on a first-order process, in 32 lanes: a peer for pid_speed.py.
 * It omits what those episodes do not use: other orders, nonidealities and the divergence test. */
#include <math.h>
#include <stdint.h>

enum { LANES = 32, RING_SIZE = 32, AXES = 3 };

typedef struct {
    double kp, ki, kd, setpoint_weight, dt, rate_decay, rate_gain, low, high;
    double error_band, rate_band, change_decay, noise, movement_weight;
} Settings;

typedef struct {
    double start, target, load, input, gain, delay, a, b_older, b_newer, c, state;
} Episode;

static inline double min(double a, double b) { return a < b ? a : b; }
static inline double max(double a, double b) { return a > b ? a : b; }

/* The episode count is a multiple of LANES. Without a table, `scales` is null. */
void run_episodes(const Settings *settings, const Episode *episodes, const double *noise,
                  int64_t episode_count, int64_t sample_count, const int64_t *bucket_counts,
                  const double *inner_edges, const double *scales, double *costs) {
    const Settings s = *settings;
    for (int64_t first = 0; first < episode_count; first += LANES) {
        double observed[AXES][LANES] = {0}, scale[3][LANES], ring[RING_SIZE * LANES];
        double measurement[LANES], setpoint[LANES], integral[LANES], output[LANES], state[LANES];
        double target[LANES], load[LANES], a[LANES], b_older[LANES], b_newer[LANES], c[LANES];
        double older[LANES], newer[LANES], sensor_noise[LANES], cost[LANES] = {0};
        double *error = observed[0], *rate = observed[1], *change = observed[2];
        int delay[LANES];
        for (int lane = 0; lane < LANES; lane++) {
            const Episode e = episodes[first + lane];
            measurement[lane] = setpoint[lane] = e.start;
            integral[lane] = output[lane] = min(max(e.input, s.low), s.high);
            target[lane] = e.target, load[lane] = e.load, delay[lane] = (int)e.delay;
            a[lane] = e.a, b_older[lane] = e.gain * e.b_older, b_newer[lane] = e.gain * e.b_newer;
            c[lane] = e.c, state[lane] = e.state, newer[lane] = e.input;
            scale[0][lane] = scale[1][lane] = scale[2][lane] = 1;
            for (int slot = 0; slot < RING_SIZE; slot++) ring[slot * LANES + lane] = e.input;
        }
        for (int64_t sample = 0; sample < sample_count; sample++) {
            if (scales) {
                int64_t row[LANES] = {0};
                const double *edge = inner_edges;
                for (int axis = 0; axis < AXES; axis++) {
                    for (int lane = 0; lane < LANES; lane++) row[lane] *= bucket_counts[axis];
                    for (int64_t bucket = 1; bucket < bucket_counts[axis]; bucket++, edge++)
#pragma omp simd
                        for (int lane = 0; lane < LANES; lane++)
                            row[lane] += observed[axis][lane] >= *edge;
                }
                for (int lane = 0; lane < LANES; lane++)
                    for (int gain = 0; gain < 3; gain++) scale[gain][lane] = scales[3 * row[lane] + gain];
#pragma omp simd
                for (int lane = 0; lane < LANES; lane++) {
                    int is_steady = (fabs(error[lane]) < s.error_band) & (fabs(rate[lane]) < s.rate_band);
                    for (int gain = 0; gain < 3; gain++)
                        scale[gain][lane] = is_steady ? 1 : scale[gain][lane];
                }
            }
            const double has_load = sample >= sample_count / 2;
            double *newest = ring + (sample & (RING_SIZE - 1)) * LANES;
#pragma omp simd
            for (int lane = 0; lane < LANES; lane++) {
                double unsaturated = s.kp * scale[0][lane] * error[lane] +
                                     s.kd * scale[2][lane] * rate[lane] + integral[lane];
                double increment = s.ki * scale[1][lane] * s.dt * error[lane];
                integral[lane] += min(max(increment, min(s.low - unsaturated, 0)),
                                      max(s.high - unsaturated, 0));
                double command = min(max(unsaturated, s.low), s.high);
                change[lane] = s.change_decay * change[lane] + command - output[lane];
                cost[lane] += s.movement_weight * fabs(command - output[lane]);
                output[lane] = command, newest[lane] = command + has_load * load[lane];
                older[lane] = newer[lane];
            }
            for (int lane = 0; lane < LANES; lane++) {
                newer[lane] = ring[((sample - delay[lane]) & (RING_SIZE - 1)) * LANES + lane];
                sensor_noise[lane] = noise[(first + lane) * sample_count + sample];
            }
#pragma omp simd
            for (int lane = 0; lane < LANES; lane++) {
                state[lane] = b_older[lane] * older[lane] + b_newer[lane] * newer[lane] +
                              a[lane] * state[lane];
                double value = c[lane] * state[lane], measured = value + s.noise * sensor_noise[lane];
                rate[lane] = s.rate_decay * rate[lane] + s.rate_gain * (measurement[lane] - measured);
                error[lane] = target[lane] - measured;
                integral[lane] -= s.kp * (1 - s.setpoint_weight) * (target[lane] - setpoint[lane]);
                measurement[lane] = measured, setpoint[lane] = target[lane];
                cost[lane] += fabs(target[lane] - value) * s.dt;
            }
        }
        for (int lane = 0; lane < LANES; lane++) costs[first + lane] = cost[lane];
    }
}
