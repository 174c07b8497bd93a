// A decoder's steps apart from attention.

// == add_norm
// A block of 512 takes one token: the residual sum, and its RMS norm.

using Eight = AlignedVector<T, 8>;
constexpr int ROUNDS = (N / 8 + 511) / 512;
size_t row = size_t(blockIdx.x) * (N / 8);
Eight kept[ROUNDS];
float squares = 0;
for (int round = 0, at = threadIdx.x; round < ROUNDS && at < N / 8; round++, at += 512) {
  Eight a = reinterpret_cast<const Eight*>(x)[row + at];
  Eight b = reinterpret_cast<const Eight*>(delta)[row + at];
  for (int i = 0; i < 8; i++) {
    a[i] = a[i] + b[i];
    squares += float(a[i]) * float(a[i]);
  }
  reinterpret_cast<Eight*>(sum)[row + at] = kept[round] = a;
}
__shared__ float of_warp[16];
squares = warp_sum(squares);
if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = squares;
__syncthreads();
float factor = rsqrtf(warp_sum(threadIdx.x % 32 < 16 ? of_warp[threadIdx.x % 32] : 0.f) / N + EPS);
for (int round = 0, at = threadIdx.x; round < ROUNDS && at < N / 8; round++, at += 512) {
  Eight a = kept[round], w = reinterpret_cast<const Eight*>(weight)[at];
  for (int i = 0; i < 8; i++) a[i] = T(float(a[i]) * factor) * w[i];
  reinterpret_cast<Eight*>(normed)[row + at] = a;
}

// == gate
// `both` is [tokens, 2 * N]: the gate, then the up projection.

using Eight = AlignedVector<T, 8>;
size_t at = blockIdx.x * blockDim.x + threadIdx.x, row = size_t(blockIdx.y) * (N / 8);
if (at >= N / 8) return;
Eight a = reinterpret_cast<const Eight*>(both)[2 * row + at];
Eight b = reinterpret_cast<const Eight*>(both)[2 * row + N / 8 + at];
for (int i = 0; i < 8; i++) a[i] = T(float(a[i]) / (1 + __expf(-float(a[i]))) * float(b[i]));
reinterpret_cast<Eight*>(out)[row + at] = a;

// == product
// x [tokens, K] times the transpose of w [N, K], for so few tokens that reading w is the cost.
// A block takes 8 * COLUMNS tokens and 16 * ROWS rows of w, and its eight warps share K out.
// With BITS under 16, w has affine codes in groups of GROUP. With GATED, its first half is a gate
// and its second an up projection. A tile then has eight rows of each, which end up in one lane.

using Math = Tile<T>;
constexpr int EACH = 128 / BITS;  // weights in a lane's 16-byte load
int tokens = x_shape[0], K = x_shape[1], N = w_shape[0] / (1 + GATED);
int warp = threadIdx.x / 32, lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
int first_token = blockIdx.x * 8 * COLUMNS, first_row = blockIdx.y * ROWS * (GATED ? 8 : 16);
auto output_of = [&](int half) { return first_row + (GATED ? half / 2 : half) * 8 + g; };
size_t starts[2 * ROWS];
#pragma unroll
for (int half = 0; half < 2 * ROWS; half++) {
  starts[half] = size_t(min(output_of(half), N - 1) + GATED * (half % 2) * N) * K;
}

float sums[ROWS][COLUMNS][4] = {};
for (int base = warp * STEPS * 4 * EACH; base < K; base += 8 * STEPS * 4 * EACH) {
  uint4 loaded[STEPS][2 * ROWS];
  float scale[STEPS][2 * ROWS], bias[STEPS][2 * ROWS];
#pragma unroll
  for (int step = 0; step < STEPS; step++) {
#pragma unroll
    for (int half = 0; half < 2 * ROWS; half++) {
      size_t at = starts[half] + min(base + (step * 4 + t) * EACH, K - EACH);
      loaded[step][half] = __ldcs(reinterpret_cast<const uint4*>(w) + at / EACH);
      if (BITS < 16) scale[step][half] = scales[at / GROUP], bias[step][half] = biases[at / GROUP];
    }
  }
#pragma unroll
  for (int part = 0; part < STEPS * EACH / 8; part++) {
    int step = part / (EACH / 8), eighth = part % (EACH / 8);
    int k = base + (step * 4 + t) * EACH + eighth * 8;
    unsigned left[2 * ROWS][4];
#pragma unroll
    for (int half = 0; half < 2 * ROWS; half++) {
      uint4 bits = loaded[step][half];
      unsigned words[4] = {bits.x, bits.y, bits.z, bits.w};
      if constexpr (BITS < 16) {
        widen<T, BITS>(words + eighth * BITS / 4, scale[step][half], bias[step][half], left[half]);
      } else {
        for (int i = 0; i < 4; i++) left[half][i] = words[i];
      }
    }
#pragma unroll
    for (int column = 0; column < COLUMNS; column++) {
      unsigned right[4] = {};  // past the end of K, zeros cancel the weights that were read twice
      if (k < K) Math::load(x + min(first_token + column * 8 + g, tokens - 1) * K + k, right);
#pragma unroll
      for (int i = 0; i < 2 * ROWS; i++) {
        int row = i % ROWS, p = i / ROWS * 2;
        const unsigned *low = left[2 * row], *high = left[2 * row + 1];
        unsigned a[4] = {low[p], high[p], low[p + 1], high[p + 1]};
        Math::multiply_add(sums[row][column], a, right[p], right[p + 1]);
      }
    }
  }
}

__shared__ float4 shares[8][COLUMNS][32];
#pragma unroll
for (int row = 0; row < ROWS; row++) {
  if (row) __syncthreads();
#pragma unroll
  for (int column = 0; column < COLUMNS; column++) {
    const float* own = sums[row][column];
    shares[warp][column][lane] = {own[0], own[1], own[2], own[3]};
  }
  __syncthreads();
  if (warp >= COLUMNS) continue;
  float total[4] = {};
#pragma unroll
  for (int from = 0; from < 8; from++) {
    float4 share = shares[from][warp][lane];
    total[0] += share.x, total[1] += share.y, total[2] += share.z, total[3] += share.w;
  }
#pragma unroll
  for (int i = 0; i < (GATED ? 2 : 4); i++) {
    int token = first_token + warp * 8 + 2 * t + i % 2, output = output_of(2 * row + i / 2);
    float value = GATED ? total[i] / (1 + __expf(-total[i])) * total[i % 2 + 2] : total[i];
    if (token < tokens && output < N) out[size_t(token) * N + output] = T(value);
  }
}
