// Vectors of fp32, as wide as the machine's. Tensors hold `Real`, which each build fixes as fp32 or bf16.
#pragma once

#include <stdint.h>
#include <string.h>

#include <algorithm>
#include <cmath>
#include <vector>

#ifdef __AVX512F__
#include <immintrin.h>
constexpr int LANES = 16;
#elif defined(__AVX__)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif

constexpr int VECTORS = LANES == 16 ? 4 : 2;  // in each row of a block of sums that stays in the registers

#define INLINE static inline __attribute__((always_inline))
#define PRAGMA(text) _Pragma(#text)
#define UNROLLED PRAGMA(GCC unroll 16)
// Waking the other threads takes longer than a little work does.
#define THREADS(values) num_threads(threads) if ((values) > 16384)

using Int = int64_t;
using Bf16 = uint16_t;
using Real = REAL;
typedef float Vector __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));

INLINE Vector all(float x) { return x - Vector{}; }
INLINE Int padded(Int count) { return (count + LANES - 1) / LANES * LANES; }

INLINE Vector load(const float* from) {
    Vector x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE Vector load(const Bf16* from) {
    Halves x;
    memcpy(&x, from, sizeof x);
#ifdef __AVX512F__
    return (Vector)((Bits)_mm512_cvtepu16_epi32((__m256i)x) << 16);
#else
    return (Vector)(__builtin_convertvector(x, Bits) << 16);
#endif
}

INLINE void store(float* to, Vector x) { memcpy(to, &x, sizeof x); }

INLINE void store(Bf16* to, Vector x) {
#ifdef __AVX512BF16__
    auto rounded = _mm512_cvtneps_pbh(x);
#else
    Bits bits = (Bits)x, nearest = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    auto rounded = __builtin_convertvector(x == x ? nearest : Bits{} + 0x7fc0, Halves);
#endif
    memcpy(to, &rounded, sizeof rounded);
}

// These two touch no memory past the `left` values that a row still has. The missing lanes read as zero.
template <class T>
INLINE Vector load(const T* from, Int left) {
    if (__builtin_expect(left >= LANES, 1)) return load(from);
    T part[LANES] = {};
    memcpy(part, from, left * sizeof(T));
    return load(part);
}

template <class T>
INLINE void store(T* to, Vector x, Int left) {
    if (__builtin_expect(left >= LANES, 1)) return store(to, x);
    T part[LANES];
    store(part, x);
    memcpy(to, part, left * sizeof(T));
}

template <class From, class To>
INLINE void copy(const From* from, To* to, Int count, float scale = 1) {
    for (Int i = 0; i < count; i += LANES) store(to + i, load(from + i, count - i) * scale, count - i);
}

INLINE Vector larger(Vector a, Vector b) { return a > b ? a : b; }

template <class Join>
INLINE float fold(Vector x, Join join) {
    Bits lanes;
    UNROLLED for (int i = 0; i < LANES; i++) lanes[i] = i;
    UNROLLED for (int half = LANES / 2; half; half /= 2) {
#ifdef __clang__
        Vector other;
        UNROLLED for (int i = 0; i < LANES; i++) other[i] = x[i ^ half];
#else
        Vector other = __builtin_shuffle(x, lanes ^ half);
#endif
        x = join(x, other);
    }
    return x[0];
}

INLINE float sum(Vector x) { return fold(x, [](Vector a, Vector b) { return a + b; }); }
INLINE float largest(Vector x) { return fold(x, [](Vector a, Vector b) { return larger(a, b); }); }

// To fp32's last digit or two, and NaN stays NaN. Below e^-60 it is zero, as denormal numbers are slow to multiply.
INLINE Vector exponential(Vector power) {
    Vector x = power > 88 ? all(88) : power;
    Vector shifted = x * 1.44269504f + 12582912.f;  // 1.5 * 2^23, which leaves the nearest integer in the low bits
    Vector twos = shifted - 12582912.f;
    Vector rest = x - twos * 0.693145752f - twos * 1.42860682e-6f;
    Vector series = all(1 / 5040.f);
    UNROLLED for (float term : {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 0.5f, 1.f, 1.f}) series = series * rest + term;
    return power < -60 ? Vector{} : series * (Vector)(((Bits)shifted + 127) << 23);
}

// Replaces a padded row x by exp((x - its largest) * scale), and gives that largest and the row's new sum.
struct Exponentials {
    float top, total;
};

INLINE Exponentials exponentiate(float* row, Int count, float scale = 1) {
    std::fill(row + count, row + padded(count), -INFINITY);
    Vector most = all(-INFINITY);
    for (Int i = 0; i < count; i += LANES) most = larger(most, load(row + i));
    float top = largest(most);
    double total = 0;
    for (Int start = 0; start < count; start += 1024) {  // a sum over a whole vocabulary would lose digits
        Vector part = {};
        for (Int i = start; i < std::min(count, start + 1024); i += LANES) {
            Vector x = exponential((load(row + i) - top) * scale);
            store(row + i, x);
            part += x;
        }
        total += sum(part);
    }
    return {top, float(total)};
}

// Zeros, aligned for vectors.
class Scratch {
    std::vector<Vector> vectors;

public:
    explicit Scratch(Int count) : vectors(padded(count) / LANES) {}
    operator float*() { return reinterpret_cast<float*>(vectors.data()); }
};
