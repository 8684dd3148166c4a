// One new token's attention for each reply in a cache, over its stored prompt and then its own entries.
#include "vectors.h"

namespace {

constexpr int HEADS = 4;  // of a group, for which a key is read once

// Some entries of one key-value head, and where their scores lie in a row.
struct Run {
    const Real *keys, *values;
    Int count, place;
};

template <int COUNT>
void attend_heads(const Real* q, Real* out, const Run (&runs)[2], Int width, float* queries, float* scores) {
    Int seen = runs[0].count + runs[1].count, row = padded(seen), wide = padded(width);
    for (int h = 0; h < COUNT; h++) copy(q + h * width, queries + h * wide, width, 1 / std::sqrt(float(width)));
    for (Run run : runs)
        for (Int key = 0; key < run.count; key++) {
            Vector dots[COUNT] = {};
            for (Int i = 0; i < width; i += LANES) {
                __builtin_prefetch(run.values + key * width + i);
                Vector entry = load(run.keys + key * width + i, width - i);
                UNROLLED for (int h = 0; h < COUNT; h++) dots[h] += entry * load(queries + h * wide + i);
            }
            UNROLLED for (int h = 0; h < COUNT; h++) scores[h * row + run.place + key] = sum(dots[h]);
        }
    float totals[COUNT];
    for (int h = 0; h < COUNT; h++) totals[h] = exponentiate(scores + h * row, seen).total;
    for (Int start = 0; start < width; start += VECTORS * LANES) {
        Vector sums[COUNT][VECTORS] = {};
        for (Run run : runs)
            for (Int key = 0; key < run.count; key++)
                UNROLLED for (int v = 0; v < VECTORS; v++)
                    if (Int i = start + v * LANES; i < width) {
                        Vector entry = load(run.values + key * width + i, width - i);
                        UNROLLED for (int h = 0; h < COUNT; h++) sums[h][v] += scores[h * row + run.place + key] * entry;
                    }
        UNROLLED for (int h = 0; h < COUNT; h++)
            UNROLLED for (int v = 0; v < VECTORS; v++)
                if (Int i = start + v * LANES; i < width) store(out + h * width + i, sums[h][v] / totals[h], width - i);
    }
}

}  // namespace

// Both caches are [2, entries, kv_heads, room, width]. A column of `table` is a slot's stored prompt, that prompt's
// length, and its own length. The new key and value are stored first.
extern "C" void decode(Int threads, const Real* q, const Real* k, const Real* v, Real* out, const Int* table, Int count,
                       const Real* prompts, Int prompt_slots, Int prompt_room, Real* replies, Int reply_slots,
                       Int reply_room, Int heads, Int kv_heads, Int width, Int window) {
    constexpr decltype(&attend_heads<1>) attend[] = {attend_heads<1>, attend_heads<2>, attend_heads<3>, attend_heads<4>};
    Int group = heads / kv_heads;
#pragma omp parallel THREADS(64 * count * heads * width)
    {
        Scratch queries(HEADS * padded(width)), scores(HEADS * padded(prompt_room + reply_room));
#pragma omp for schedule(guided)
        for (Int task = 0; task < kv_heads * count; task++) {
            Int head = task / count, slot = task % count, at = slot * kv_heads + head;
            Int stored = table[slot], shared = table[count + slot], own = table[2 * count + slot];
            const Real* prompt_keys = prompts + (stored * kv_heads + head) * prompt_room * width;
            const Real* prompt_values = prompt_keys + prompt_slots * kv_heads * prompt_room * width;
            Real* keys = replies + at * reply_room * width;
            Real* values = keys + reply_slots * kv_heads * reply_room * width;
            std::copy_n(k + at * width, width, keys + own * width);
            std::copy_n(v + at * width, width, values + own * width);

            Int hidden = window ? std::max<Int>(0, shared + own + 1 - window) : 0;
            Int early = std::min(hidden, shared), late = hidden - early;
            Run runs[] = {{prompt_keys + early * width, prompt_values + early * width, shared - early, 0},
                          {keys + late * width, values + late * width, own + 1 - late, shared - early}};
            for (Int first = 0; first < group; first += HEADS) {
                Int place = (at * group + first) * width;
                attend[std::min<Int>(HEADS, group - first) - 1](q + place, out + place, runs, width, queries, scores);
            }
        }
    }
}
