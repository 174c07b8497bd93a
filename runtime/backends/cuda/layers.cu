// A decoder's steps between its products.

// The factor of an RMS norm over N elements, from each of a block's 512 threads' squares.
template <int N>
__device__ float norm_factor(float squares, float eps, float (&of_warp)[16]) {
  squares = warp_sum(squares);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = squares;
  __syncthreads();
  return rsqrtf(warp_sum(threadIdx.x % 32 < 16 ? of_warp[threadIdx.x % 32] : 0.f) / N + eps);
}

// == add_norm
// A block of 512 takes one token: the residual sum, and its RMS norm. Without ADD, the sum is `x`.

using Eight = AlignedVector<T, 8>;
constexpr int ROUNDS = (N / 8 + 511) / 512;
size_t row = size_t(blockIdx.x) * (N / 8);
__shared__ float of_warp[2][16];
auto each = [&](auto visit) {
#pragma unroll
  for (int round = 0; round < ROUNDS; round++) {
    if (int at = round * 512 + threadIdx.x; at < N / 8) visit(round, at);
  }
};
Eight kept[ROUNDS], added[ROUNDS], weights[ROUNDS];
float squares = 0, factor = 1;
each([&](int round, int at) { weights[round] = reinterpret_cast<const Eight*>(weight)[at]; });
await_inputs();
each([&](int round, int at) {
  kept[round] = reinterpret_cast<const Eight*>(x)[row + at];
  added[round] = reinterpret_cast<const Eight*>(delta)[row + at];
  for (int i = 0; NORM_DELTA && i < 8; i++) squares += float(added[round][i]) * float(added[round][i]);
});
if (NORM_DELTA) factor = norm_factor<N>(squares, EPS, of_warp[0]), squares = 0;
each([&](int round, int at) {
  Eight w = NORM_DELTA ? reinterpret_cast<const Eight*>(delta_weight)[at] : Eight();
  for (int i = 0; i < 8; i++) {
    T more = NORM_DELTA ? T(T(float(added[round][i]) * factor) * w[i]) : added[round][i];
    float total = float(kept[round][i]) + (ADD ? float(more) : 0.f);
    if (NORM_DELTA && SAME<T, float16> && fabsf(total) > 65504) total = copysignf(65504, total);
    kept[round][i] = T(total);
    squares += float(kept[round][i]) * float(kept[round][i]);
  }
  reinterpret_cast<Eight*>(sum)[row + at] = kept[round];
});
factor = norm_factor<N>(squares, EPS, of_warp[1]);
each([&](int round, int at) {
  Eight a = kept[round];
  for (int i = 0; i < 8; i++) a[i] = T(float(a[i]) * factor) * weights[round][i];
  reinterpret_cast<Eight*>(normed)[row + at] = a;
});

// == gate
// `both` is [tokens, 2 * N]: the gate, then the up projection.

using Eight = AlignedVector<T, 8>;
size_t at = blockIdx.y * blockDim.x + threadIdx.x, row = size_t(blockIdx.x) * (N / 8);
if (at >= N / 8) return;
Eight a = reinterpret_cast<const Eight*>(both)[2 * row + at];
Eight b = reinterpret_cast<const Eight*>(both)[2 * row + N / 8 + at];
for (int i = 0; i < 8; i++) a[i] = T(activate<ACTIVATION>(float(a[i]), float(b[i])));
reinterpret_cast<Eight*>(out)[row + at] = a;

// == map
// One OPERATION, as tracing.py numbers them, on the elements of `a` and of `b` or else a `number`. The
// result has `columns` in a row. An operand with a step of 0 is repeated along that axis.

size_t at = size_t(blockIdx.y) * 256 + threadIdx.x, row = blockIdx.x;
if (at >= columns) return;
float x = float(a[row * a_row + at * a_column]), y = NUMBER ? float(T(number)) : float(b[row * b_row + at * b_column]);
float results[] = {x + y, x * y, x / y, float(x == y), sigmoid(x), x};
out[row * columns + at] = T(results[OPERATION]);

// == join
// Puts each row of `b`, with B elements, after that of `a`, with A.

size_t at = size_t(blockIdx.y) * 256 + threadIdx.x, row = blockIdx.x;
if (at < A + B) out[row * (A + B) + at] = at < A ? a[row * A + at] : b[row * B + at - A];

// == take_columns
// Each of a row's N results is the element that `columns` names among its M, or FILLER for one past those.

size_t at = size_t(blockIdx.y) * 256 + threadIdx.x, row = blockIdx.x;
if (at < N) out[row * N + at] = columns[at] < M ? x[row * M + columns[at]] : T(FILLER);
