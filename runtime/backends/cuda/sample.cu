// Keyed sampling, as runtime/sampling/sampler.py defines it, with no sort.

// Joins one value from each of a block's 512 threads, in a fixed order. All get the result.
template <typename V, typename Join>
__device__ V block_reduce(V x, Join join) {
  __shared__ V of_warp[16];
  x = warp_reduce(x, join);
  __syncthreads();
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = x;
  __syncthreads();
  x = of_warp[0];
  for (int warp = 1; warp < 16; warp++) x = join(x, of_warp[warp]);
  return x;
}

// Unsigned integers that sort as the floats do.
__device__ inline unsigned rank_of(float x) {
  unsigned bits = __float_as_uint(x + 0.f);
  return bits >> 31 ? ~bits : bits | 0x80000000u;
}

// == sample
// A block takes one row. `dials` has its temperature, top_k, top_p and min_p as a gap in logits.
// `masks` has a row of bits for each row of logits, or fewer bytes than that if none is masked.

size_t row = blockIdx.x;
const T* own = logits + row * V;
const unsigned char* mask = masks_shape[1] * 8 >= V ? masks + row * masks_shape[1] : nullptr;
float heat = dials[row * 4], top_k = dials[row * 4 + 1], top_p = dials[row * 4 + 2];
const float never = __uint_as_float(0xFF800000u);
auto larger = [](auto a, auto b) { return a > b ? a : b; };
auto each = [&](auto visit) {
#pragma unroll 12
  for (int id = threadIdx.x; id < V; id += 512) {
    float x = float(own[id]);
    visit(id, !mask || mask[id / 8] >> id % 8 & 1 ? x : never);
  }
};

unsigned lowest = 0;  // the rank of the lowest logit that is kept
float gap = dials[row * 4 + 3];
if (heat > 0 && (top_k > 0 || top_p < 1 || gap > never)) {
  float mine = never;
  each([&](int, float x) { mine = fmaxf(mine, x); });
  float most = block_reduce(mine, larger), cold = 1 / heat;
  auto one = [](float) { return 1.f; };
  auto odds = [&](float x) { return __expf((x - most) * cold); };
  auto total_from = [&](unsigned rank, auto weigh) {
    float sum = 0;
    if (rank_of(mine) >= rank) each([&](int, float x) { sum += rank_of(x) >= rank ? weigh(x) : 0.f; });
    return block_reduce(sum, [](float a, float b) { return a + b; });
  };
  // The highest rank from which the weights reach `enough`, found bit by bit.
  auto search = [&](float enough, auto weigh) {
    constexpr int SPARE = cuda::std::is_same_v<T, __nv_bfloat16> ? 16 : 0;
    unsigned rank = 0;
#pragma unroll 1
    for (int bit = 31; bit >= SPARE; bit--) {
      float total = total_from(rank | 1u << bit, weigh);
      if (total > 0 && total >= enough) rank |= 1u << bit;
    }
    return rank;
  };
  if (top_k > 0) lowest = search(top_k, one);
  if (top_p < 1) {
    float mass = total_from(lowest, odds);
    if (top_k > 0) {  // ties for the last place are kept, and only top_k of them count
      float last = -never;
      each([&](int, float x) { last = rank_of(x) >= lowest ? fminf(last, x) : last; });
      mass -= (total_from(lowest, one) - top_k) * odds(-block_reduce(-last, larger));
    }
    lowest = max(lowest, search(top_p * mass, odds));
  }
  lowest = max(lowest, rank_of(most + gap));
}

unsigned long long best = 0;  // a score's rank, and then the id, inverted so that the lowest wins
each([&](int id, float x) {
  if (rank_of(x) < lowest) return;
  if (heat > 0) {
    unsigned bits = id;
    for (int i = 0; i < 2; i++) {
      bits += keys[row * 2 + i];
      bits = (bits ^ bits >> 16) * 0x7FEB352Du;
      bits = (bits ^ bits >> 15) * 0x2C1B3C6Du;
    }
    x -= heat * logf(-logf((float(bits >> 9) + 0.5f) / 8388608));
  }
  best = larger(best, (unsigned long long)rank_of(x) << 32 | ~unsigned(id));
});
best = block_reduce(best, larger);
if (threadIdx.x == 0) tokens[row] = best ? ~unsigned(best) : 0;
