// The steps that treat each token alone. Each reads its input once, works in fp32, and rounds once.
#include "vectors.h"

extern "C" void norm(Int threads, const Real* xs, const Real* weight, Real* outs, float* scales, Int rows, Int width,
                     double eps) {
#pragma omp parallel for THREADS(rows * width)
    for (Int row = 0; row < rows; row++) {
        const Real* x = xs + row * width;
        Vector squares = {};
        for (Int i = 0; i < width; i += LANES) squares += load(x + i, width - i) * load(x + i, width - i);
        float scale = scales[row] = 1 / std::sqrt(sum(squares) / width + float(eps));
        for (Int i = 0, left = width; left > 0; i += LANES, left -= LANES)
            store(outs + row * width + i, load(x + i, left) * scale * load(weight + i, left), left);
    }
}

// The weight's gradient comes in a part for each block of rows, so that it does not depend on the number of threads.
extern "C" void norm_backward(Int threads, const Real* grads, const Real* xs, const Real* weight, const float* scales,
                              Real* outs, float* parts, Int rows, Int width, Int block) {
#pragma omp parallel for THREADS(rows * width)
    for (Int start = 0; start < rows; start += block) {
        float* part = parts + start / block * width;
        for (Int row = start; row < std::min(rows, start + block); row++) {
            const Real *x = xs + row * width, *grad = grads + row * width;
            float scale = scales[row];
            Vector along = {};
            for (Int i = 0, left = width; left > 0; i += LANES, left -= LANES) {
                Vector product = load(grad + i, left) * load(x + i, left) * scale;
                along += product * load(weight + i, left);
                store(part + i, load(part + i, left) + product, left);
            }
            float pull = sum(along) / width * scale;
            for (Int i = 0, left = width; left > 0; i += LANES, left -= LANES) {
                Vector out = load(grad + i, left) * load(weight + i, left) - load(x + i, left) * pull;
                store(outs + row * width + i, out * scale, left);
            }
        }
    }
}

extern "C" void rotate(Int threads, const Real* xs, Int stride, const Real* cosines, const Real* sines, Real* outs,
                       Int tokens, Int heads, Int width, double direction) {
    Int half = width / 2;
#pragma omp parallel for THREADS(tokens * heads * width)
    for (Int token = 0; token < tokens; token++)
        for (Int i = 0, left = half; left > 0; i += LANES, left -= LANES) {
            Vector cos = load(cosines + token * width + i, left);
            Vector sin = load(sines + token * half + i, left) * float(direction);
            for (Int head = 0; head < heads; head++) {
                const Real* x = xs + token * stride + head * width + i;
                Real* out = outs + (token * heads + head) * width + i;
                Vector low = load(x, left), high = load(x + half, left);
                store(out, low * cos - high * sin, left);
                store(out + half, high * cos + low * sin, left);
            }
        }
}

extern "C" void swiglu(Int threads, const Real* both, Real* outs, Int rows, Int width) {
#pragma omp parallel for THREADS(rows * width)
    for (Int row = 0; row < rows; row++)
        for (Int i = 0, left = width; left > 0; i += LANES, left -= LANES) {
            Vector gate = load(both + 2 * row * width + i, left), up = load(both + (2 * row + 1) * width + i, left);
            store(outs + row * width + i, gate / (1 + exponential(-gate)) * up, left);
        }
}

extern "C" void swiglu_backward(Int threads, const Real* grads, const Real* both, Real* outs, Int rows, Int width) {
#pragma omp parallel for THREADS(rows * width)
    for (Int row = 0; row < rows; row++)
        for (Int i = 0, left = width; left > 0; i += LANES, left -= LANES) {
            Int at = 2 * row * width + i;
            Vector gate = load(both + at, left), up = load(both + at + width, left);
            Vector sigmoid = 1 / (1 + exponential(-gate)), passed = load(grads + row * width + i, left) * sigmoid;
            store(outs + at, passed * up * (1 + gate * (1 - sigmoid)), left);
            store(outs + at + width, passed * gate, left);
        }
}

// GELU with tanh, as x times a sigmoid.
extern "C" void gelu(Int threads, const Real* values, Real* outs, Int rows, Int width) {
#pragma omp parallel for THREADS(rows * width)
    for (Int row = 0; row < rows; row++)
        for (Int i = 0, left = width; left > 0; i += LANES, left -= LANES) {
            Vector x = load(values + row * width + i, left);
            store(outs + row * width + i, x / (1 + exponential(-x * (1.59576912f + 0.0713548163f * x * x))), left);
        }
}

// Gives each row's logsumexp. The softmax goes to `same`, which may be the logits, or to `wide`, if there is either.
extern "C" void softmax(Int threads, const Real* logits, float* normalizers, Real* same, float* wide, Int rows,
                        Int width, double scale) {
#pragma omp parallel THREADS(rows * width)
    {
        Scratch weights(width);
#pragma omp for
        for (Int row = 0; row < rows; row++) {
            copy(logits + row * width, +weights, width);
            auto [top, total] = exponentiate(weights, width, scale);
            normalizers[row] = top * scale + std::log(total);
            if (same) copy(+weights, same + row * width, width, 1 / total);
            if (wide) copy(+weights, wide + row * width, width, 1 / total);
        }
    }
}

extern "C" void accumulate(Int threads, float* totals, const Real* terms, Int count) {
#pragma omp parallel for THREADS(count)
    for (Int i = 0; i < count; i += LANES)
        store(totals + i, load(totals + i, count - i) + load(terms + i, count - i), count - i);
}
