// The convolutional stem of a speech encoder: two convolutions of kernel size 3. Their weights are floats.
#pragma once
#include "activation.h"
#include "norm.h"

enum { TAPS = 3, FRAMES_PER_TASK = 24, FRAMES_AT_ONCE = 3, OUTPUTS_AT_ONCE = 4 };

// A convolution of stride 1 gives two frames for each node, and one of stride 2 gives one.
INLINE int64_t frames_per_row(const Run *run, const Convolve *call) { return run->sizes.block * 2 / call->stride; }

// The frames of one row around the centre of an output frame, end to end, with zeros past its ends.
static void gather_window(const Run *run, const Convolve *call, int64_t row, int64_t frame, float *window) {
    const int64_t pitch = call->stride == 1 ? call->frames : 2 * run->sizes.block, channels = call->channels;
    const float *input = (float *)run->table[call->input] + row * pitch * channels;
    for (int64_t tap = 0, at = frame * call->stride - 1; tap < TAPS; tap++, at++) {
        if (at < 0 || at >= smaller(pitch, call->frames)) memset(window + tap * channels, 0, 4 * (size_t)channels);
        else memcpy(window + tap * channels, input + at * channels, 4 * (size_t)channels);
    }
}

// windows [FRAMES_AT_ONCE, width] and weights [OUTPUTS_AT_ONCE, width] -> sums [FRAMES_AT_ONCE, LANES]
INLINE void multiply_windows(const float *windows, const float *weights, int64_t width, float *result) {
    Floats sums[FRAMES_AT_ONCE][OUTPUTS_AT_ONCE] = {0};
    for (int64_t at = 0; at < width; at += LANES)
        UNROLLED for (int output = 0; output < OUTPUTS_AT_ONCE; output++)
            UNROLLED for (int frame = 0; frame < FRAMES_AT_ONCE; frame++) {
                const Floats x = load(windows + frame * width + at);
                sums[frame][output] = multiply_add(x, load(weights + output * width + at), sums[frame][output]);
            }
    UNROLLED for (int frame = 0; frame < FRAMES_AT_ONCE; frame++)
        UNROLLED for (int output = 0; output < OUTPUTS_AT_ONCE; output++)
            result[frame * LANES + output] = total(sums[frame][output]);
}

static void convolve_task(const void *work, int64_t index, int thread) {
    const Run *run = ((const Work *)work)->run;
    const Convolve *call = &((const Work *)work)->call->convolve;
    const int64_t frames = frames_per_row(run, call), tasks = ceil_div(frames, FRAMES_PER_TASK), row = index / tasks;
    const int64_t first = index % tasks * FRAMES_PER_TASK, width = TAPS * call->channels, outputs = call->outputs;
    const float *weights = run->table[call->weight], *bias = run->table[call->bias];
    const float *positions = run->table[call->position_table];
    float *windows = scratch_of(run, thread), *result = (float *)run->table[call->result] + row * frames * outputs;
    for (int frame = 0; frame < FRAMES_PER_TASK; frame++)
        gather_window(run, call, row, first + frame, windows + frame * width);
    for (int64_t column = 0; column < outputs; column += LANES) {
        float sums[FRAMES_PER_TASK * LANES];
        for (int part = 0; part < LANES; part += OUTPUTS_AT_ONCE)
            for (int frame = 0; frame < FRAMES_PER_TASK; frame += FRAMES_AT_ONCE)
                multiply_windows(windows + frame * width, weights + (column + part) * width, width,
                                 sums + frame * LANES + part);
        for (int64_t frame = first; frame < smaller(first + FRAMES_PER_TASK, frames); frame++) {
            Floats y =
                activated(load(sums + (frame - first) * LANES) + (bias ? load(bias + column) : broadcast(0)), GELU);
            if (positions) y += load(positions + smaller(frame, call->frames / 2 - 1) * outputs + column);
            store(result + frame * outputs + column, y);
        }
    }
}
