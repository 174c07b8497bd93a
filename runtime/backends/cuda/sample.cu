// Keyed sampling and logprobs, as runtime/sampling/sampler.py defines them, with no sort.

// What to do with one row of logits. sampling.py writes these, and each place is one in `ints`.
struct Request {
  int logits[2];  // where they lie, in bytes
  float heat, top_k, top_p, gap;  // min_p is a gap in logits
  unsigned keys[2];
  int mask;  // 0 for none
  int adjustments, adjusted;  // the place of that many ids, which their factors and shifts follow
  int token;  // -1 to sample one, or -2 for padding
  int tops;  // the alternatives to give beside the token's logprob, or -1 for no logprob
};

// Joins one value from each of a block's 1,024 threads, in a fixed order. All get the result.
template <typename V, typename Join>
__device__ V block_reduce(V x, Join join) {
  __shared__ V of_warp[32];
  x = warp_reduce(x, join);
  __syncthreads();
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = x;
  __syncthreads();
  return warp_reduce(of_warp[threadIdx.x % 32], join);
}

// Unsigned integers that sort as the floats do.
__device__ inline unsigned rank_of(float x) {
  unsigned bits = __float_as_uint(x + 0.f);
  return bits >> 31 ? ~bits : bits | 0x80000000u;
}

// Sorts as the score does, and among equal ones, puts the lowest id highest.
__device__ inline unsigned long long rank_with_id(float score, int id) {
  return (unsigned long long)rank_of(score) << 32 | ~unsigned(id);
}

// == sample
// A block takes one request, and its V logits RUN at a time. They are counted from `logits` if
// RELATIVE. Its record has RECORD integers: the token, whether the logits are NaN, and then pairs of an
// id and the bits of its logprob, beginning with the token's. Unless `place` is -1, the integer there says
// where the requests begin.

const int* ints = all_ints + (place < 0 ? 0 : all_ints[place]);
const Request request = reinterpret_cast<const Request*>(ints)[blockIdx.x];
if (request.token < -1) return;
const T* own = reinterpret_cast<const T*>((RELATIVE ? reinterpret_cast<size_t>(logits) : 0) + address_at(request.logits));
int* record = records + blockIdx.x * RECORD;
const float never = __uint_as_float(0xFF800000u), heat = request.heat, top_k = request.top_k;
auto larger = [](auto a, auto b) { return a > b ? a : b; };
auto add = [](float a, float b) { return a + b; };
auto each_run = [&](auto visit) {
#pragma unroll 2
  for (int first = threadIdx.x * RUN; first < V; first += 1024 * RUN) visit(first, *reinterpret_cast<const AlignedVector<T, RUN>*>(own + first));
};

int token = request.token;
if (token < 0) {
  // It has a bit for each id that is allowed and whose logit isn't adjusted.
  unsigned* plain = reinterpret_cast<unsigned*>(dynamic_shared());
  const int *mask = ints + request.mask, *ids = ints + request.adjustments;
  const float* changes = reinterpret_cast<const float*>(ids + request.adjusted);
  for (int word = threadIdx.x; word < (V + 31) / 32; word += 1024) plain[word] = request.mask ? mask[word] : ~0u;
  __syncthreads();
  for (int at = threadIdx.x; at < request.adjusted; at += 1024) {
    if (ids[at] < V) atomicAnd(plain + ids[at] / 32, ~(1u << ids[at] % 32));
  }
  __syncthreads();
  auto each = [&](auto visit) {
    each_run([&](int first, AlignedVector<T, RUN> run) {
      unsigned bits = plain[first / 32] >> first % 32;
#pragma unroll
      for (int i = 0; i < RUN; i++) visit(first + i, bits >> i & 1 ? float(run[i]) : never);
    });
    for (int at = threadIdx.x; at < request.adjusted; at += 1024) {
      int id = ids[at];
      if (id >= V || (request.mask && !(mask[id / 32] >> id % 32 & 1))) continue;
      float x = float(own[id]), factor = changes[2 * at];
      visit(id, (x > 0 ? x / factor : __fmul_rn(x, factor)) + changes[2 * at + 1]);
    }
  };

  unsigned lowest = 0;  // the rank of the lowest logit that is kept
  if (heat > 0 && (top_k > 0 || request.top_p < 1 || request.gap > never)) {
    float mine = never;
    each([&](int, float x) { mine = fmaxf(mine, x); });
    float most = block_reduce(mine, larger), cold = 1 / heat;
    auto one = [](float) { return 1.f; };
    auto odds = [&](float x) { return __expf((x - most) * cold); };
    auto total_from = [&](unsigned rank, auto weigh) {
      float sum = 0;
      if (rank_of(mine) >= rank) each([&](int, float x) { sum += rank_of(x) >= rank ? weigh(x) : 0.f; });
      return block_reduce(sum, add);
    };
    // The highest rank from which the weights reach `enough`, found bit by bit.
    auto search = [&](float enough, auto weigh) {
      int spare = SAME<T, bfloat16> && !request.adjusted ? 16 : 0;
      unsigned rank = 0;
#pragma unroll 1
      for (int bit = 31; bit >= spare; bit--) {
        float total = total_from(rank | 1u << bit, weigh);
        if (total > 0 && total >= enough) rank |= 1u << bit;
      }
      return rank;
    };
    if (top_k > 0) lowest = search(top_k, one);
    if (request.top_p < 1) {
      float mass = total_from(lowest, odds);
      if (top_k > 0) {  // ties for the last place are kept, and only top_k of them count
        float last = -never;
        each([&](int, float x) { last = rank_of(x) >= lowest ? fminf(last, x) : last; });
        mass -= (total_from(lowest, one) - top_k) * odds(-block_reduce(-last, larger));
      }
      lowest = max(lowest, search(request.top_p * mass, odds));
    }
    lowest = max(lowest, rank_of(most + request.gap));
  }

  unsigned long long best = 0;
  each([&](int id, float x) {
    if (rank_of(x) < lowest) return;
    if (heat > 0) {
      unsigned bits = id;
      for (int i = 0; i < 2; i++) {
        bits += request.keys[i];
        bits = (bits ^ bits >> 16) * 0x7FEB352Du;
        bits = (bits ^ bits >> 15) * 0x2C1B3C6Du;
      }
      x -= heat * logf(-logf((float(bits >> 9) + 0.5f) / 8388608));
    }
    best = larger(best, rank_with_id(x, id));
  });
  best = block_reduce(best, larger);
  token = best ? ~unsigned(best) : 0;
}
// A NaN anywhere in a row's last hidden state reaches every one of its logits.
if (!threadIdx.x) record[0] = token, record[1] = float(own[0]) != float(own[0]);
if (request.tops < 0) return;

auto best_under = [&](unsigned long long limit) {
  unsigned long long best = 0;
  each_run([&](int first, AlignedVector<T, RUN> run) {
#pragma unroll
    for (int i = 0; i < RUN; i++) {
      if (unsigned long long rank = rank_with_id(float(run[i]), first + i); rank < limit) best = larger(best, rank);
    }
  });
  return best;
};
unsigned long long mine = best_under(~0ull), best = block_reduce(mine, larger);
float most = float(own[~unsigned(best)]), sum = 0;
each_run([&](int, AlignedVector<T, RUN> run) {
#pragma unroll
  for (int i = 0; i < RUN; i++) sum += expf(float(run[i]) - most);
});
float total = logf(block_reduce(sum, add));
auto write = [&](int nth, int id) {
  record[2 + 2 * nth] = id, record[3 + 2 * nth] = __float_as_uint(fmaxf(float(own[id]) - most - total, -9999));
};
if (!threadIdx.x) write(0, token);
for (int nth = 1; nth <= request.tops; nth++) {
  if (mine == best) write(nth, ~unsigned(best)), mine = best_under(best);
  best = block_reduce(mine, larger);
}
