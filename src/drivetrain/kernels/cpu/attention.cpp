// Causal attention over all the segments of a batch in one call, in fp32.
//
// A task is one key-value head of one segment. Its rows are the segment's tokens, each with the group of heads that
// share those keys. So a tile of rows spans few tokens, and computes few scores that the mask then hides.
#include "vectors.h"

namespace {

constexpr int ROWS = 6;  // of a block of a product
constexpr Int TILE = 8 * ROWS;

struct Matrix {
    float* at;
    Int row, column = 1;  // strides

    float* operator[](Int index) const { return at + index * row; }
    Matrix from(Int down, Int right) const { return {at + down * row + right * column, row, column}; }
    Matrix transposed() const { return {at, column, row}; }
};

template <int WIDE>
void multiply_block(Matrix a, Matrix b, Matrix out, Int rows, Int depth, bool add) {
    Vector sums[ROWS][WIDE] = {};
    const float* left[ROWS];
    UNROLLED for (Int r = 0; r < ROWS; r++) left[r] = a[std::min(r, rows - 1)];
    for (Int i = 0; i < depth; i++) {
        Vector right[WIDE];
        UNROLLED for (int v = 0; v < WIDE; v++) right[v] = load(b[i] + v * LANES);
        UNROLLED for (int r = 0; r < ROWS; r++)
            UNROLLED for (int v = 0; v < WIDE; v++) sums[r][v] += left[r][i * a.column] * right[v];
    }
    UNROLLED for (int r = 0; r < ROWS; r++)
        UNROLLED for (int v = 0; v < WIDE; v++)
            if (r < rows) store(out[r] + v * LANES, add ? load(out[r] + v * LANES) + sums[r][v] : sums[r][v]);
}

// The rows of b and of the result are padded to whole vectors.
void multiply(Matrix a, Matrix b, Matrix out, Int rows, Int depth, Int columns, bool add = false) {
    constexpr decltype(&multiply_block<1>) blocks[] = {
        multiply_block<1>, multiply_block<2>, multiply_block<3>, multiply_block<4>};
    for (Int column = 0; column < columns; column += VECTORS * LANES) {
        auto block = blocks[std::min<Int>(VECTORS, padded(columns - column) / LANES) - 1];
        for (Int row = 0; row < rows; row += ROWS)
            block(a.from(row, 0), b.from(0, column), out.from(row, column), rows - row, depth, add);
    }
}

struct Buffer : Matrix {
    Scratch memory;

    // An odd number of vectors in a row keeps a column from falling into few sets of the cache.
    Buffer(Int rows, Int columns) : Matrix{nullptr, padded(columns) | LANES}, memory(rows * row) { at = memory; }
};

struct Sizes {
    const int32_t* bounds;  // each segment's first query, and the total; then the same for keys
    Int segments, heads, kv_heads, width, longest, window;
};

struct Task : Sizes {
    Int head, group, first_query, first_key, rows, keys;
    float scale;

    Task(Sizes sizes, Int index) : Sizes(sizes), head(index % kv_heads), group(heads / kv_heads) {
        const int32_t *queries = bounds + index / kv_heads, *seen = queries + segments + 1;
        first_query = queries[0], rows = (queries[1] - queries[0]) * group;
        first_key = seen[0], keys = seen[1] - seen[0];
        scale = 1 / std::sqrt(float(width));
    }

    // Places among all the heads of all the tokens.
    Int query(Int row) const { return (first_query + row / group) * heads + head * group + row % group; }
    Int key(Int index) const { return (first_key + index) * kv_heads + head; }

    // The keys that a row sees. The last query is on the last key.
    Int end(Int row) const { return keys - rows / group + row / group + 1; }
    Int start(Int row) const { return window ? std::max<Int>(0, end(row) - window) : 0; }

    void read_keys(const Real* from, Matrix to) const {
        for (Int i = 0; i < keys; i++) copy(from + key(i) * width, to[i], width);
    }

    void transpose(Matrix from, Matrix to) const {
        for (Int block = 0; block < keys; block += LANES)
            for (Int column = 0; column < width; column++)
                for (Int i = block; i < std::min(keys, block + LANES); i++) to[column][i] = from[i][column];
    }

    void write_keys(Matrix from, Real* to) const {
        for (Int i = 0; i < keys; i++) copy(from[i], to + key(i) * width, width);
    }
};

struct Tile {
    const Task& task;
    Int first, rows, start, keys;

    Tile(const Task& task, Int first) : task(task), first(first), rows(std::min(TILE, task.rows - first)) {
        start = task.start(first) / LANES * LANES;
        keys = task.end(first + rows - 1) - start;
    }

    Int query(Int row) const { return task.query(first + row); }

    void read(const Real* from, Matrix to, float scale) const {
        for (Int row = 0; row < rows; row++) copy(from + query(row) * task.width, to[row], task.width, scale);
    }

    void score(Matrix queries, Matrix keys_across, Matrix scores) const {
        multiply(queries, keys_across.from(0, start), scores, rows, task.width, keys);
        for (Int row = 0; row < rows; row++) {
            std::fill(scores[row], scores[row] + task.start(first + row) - start, -INFINITY);
            std::fill(scores[row] + task.end(first + row) - start, scores[row] + padded(keys), -INFINITY);
        }
    }
};

}  // namespace

extern "C" void attend(Int threads, const Real* q, const Real* k, const Real* v, Real* out, float* normalizers,
                       const int32_t* bounds, Int segments, Int heads, Int kv_heads, Int width, Int longest,
                       Int window) {
#pragma omp parallel THREADS(bounds[segments] * heads * width)
    {
        Buffer values(longest, width), keys_across(width, longest);
        Buffer queries(TILE, width), scores(TILE, longest), mixed(TILE, width);
#pragma omp for schedule(dynamic)
        for (Int index = 0; index < segments * kv_heads; index++) {
            Task task({bounds, segments, heads, kv_heads, width, longest, window}, index);
            task.read_keys(k, values);
            task.transpose(values, keys_across);
            task.read_keys(v, values);
            for (Int first = 0; first < task.rows; first += TILE) {
                Tile tile(task, first);
                float totals[TILE];
                tile.read(q, queries, task.scale);
                tile.score(queries, keys_across, scores);
                for (Int row = 0; row < tile.rows; row++) {
                    auto [top, total] = exponentiate(scores[row], padded(tile.keys));
                    normalizers[tile.query(row)] = top + std::log(totals[row] = total);
                }
                multiply(scores, values.from(tile.start, 0), mixed, tile.rows, tile.keys, width);
                for (Int row = 0; row < tile.rows; row++)
                    copy(mixed[row], out + tile.query(row) * width, width, 1 / totals[row]);
            }
        }
    }
}

extern "C" void attend_backward(Int threads, const Real* grad, const Real* q, const Real* k, const Real* v,
                                const float* normalizers, Real* q_grad, Real* k_grad, Real* v_grad,
                                const int32_t* bounds, Int segments, Int heads, Int kv_heads, Int width, Int longest,
                                Int window) {
#pragma omp parallel THREADS(bounds[segments] * heads * width)
    {
        Buffer keys(longest, width), keys_across(width, longest), values_across(width, longest);
        Buffer key_grads(longest, width), value_grads(longest, width);
        Buffer queries(TILE, width), grads(TILE, width), weights(TILE, longest), score_grads(TILE, longest);
#pragma omp for schedule(dynamic)
        for (Int index = 0; index < segments * kv_heads; index++) {
            Task task({bounds, segments, heads, kv_heads, width, longest, window}, index);
            task.read_keys(v, keys);
            task.transpose(keys, values_across);
            task.read_keys(k, keys);
            task.transpose(keys, keys_across);
            std::fill(key_grads[0], key_grads[task.keys], 0);
            std::fill(value_grads[0], value_grads[task.keys], 0);
            for (Int first = 0; first < task.rows; first += TILE) {
                Tile tile(task, first);
                tile.read(q, queries, task.scale);
                tile.read(grad, grads, 1);
                tile.score(queries, keys_across, weights);
                multiply(grads, values_across.from(0, tile.start), score_grads, tile.rows, width, tile.keys);
                for (Int row = 0; row < tile.rows; row++) {
                    float *weight = weights[row], *score = score_grads[row], normalizer = normalizers[tile.query(row)];
                    std::fill(score + tile.keys, score + padded(tile.keys), 0);  // an earlier task's values made these
                    Vector parts = {};
                    for (Int i = 0; i < tile.keys; i += LANES) {
                        store(weight + i, exponential(load(weight + i) - normalizer));
                        parts += load(weight + i) * load(score + i);
                    }
                    float mean = sum(parts);
                    for (Int i = 0; i < tile.keys; i += LANES)
                        store(score + i, load(weight + i) * (load(score + i) - mean));
                }
                Int start = tile.start;
                multiply(weights.transposed(), grads, value_grads.from(start, 0), tile.keys, tile.rows, width, true);
                multiply(score_grads.transposed(), queries, key_grads.from(start, 0), tile.keys, tile.rows, width, true);
                multiply(score_grads, keys.from(start, 0), grads, tile.rows, tile.keys, width);
                for (Int row = 0; row < tile.rows; row++)
                    copy(grads[row], q_grad + tile.query(row) * width, width, task.scale);
            }
            task.write_keys(key_grads, k_grad);
            task.write_keys(value_grads, v_grad);
        }
    }
}
