// Writes and reads KV pages in place.
//
// `setup` holds a block's width and the number of splits. With BITS above 0, keys and values are
// affine codes, with a scale and a bias for each GROUP. With LATENT, a value is the first DV of its
// key's DK elements, and only keys are stored.

// One layer's keys or values in one block, each [KV, width, size]. cache/segments.py has the layout.
template <typename T, int KV, int DK, int DV, bool LATENT, int BITS, int GROUP>
struct Side {
  using Stored = cuda::std::conditional_t<(BITS > 0), unsigned, T>;
  const Stored* pool;
  const T *scales, *biases;

  __device__ Side(size_t block, int layer, bool of_values, int width) {
    auto codes = [&](int size) { return size_t(KV) * width * size * (BITS ? BITS : 8 * sizeof(T)) / 8; };
    auto groups = [&](int size) { return BITS ? size_t(KV) * width * size / GROUP : 0; };
    auto bytes = [&](int size) { return codes(size) + 2 * groups(size) * sizeof(T); };
    of_values &= !LATENT;
    size_t start = block + layer * bytes(LATENT ? DK : DK + DV) + of_values * bytes(DK);
    pool = reinterpret_cast<const Stored*>(start);
    scales = reinterpret_cast<const T*>(start + codes(of_values ? DV : DK));
    biases = scales + groups(of_values ? DV : DK);
  }
};

// Eight of a pool's elements, from `at` on.
template <typename T, int BITS, int GROUP, typename Stored>
__device__ void read_eight(const Stored* pool, const T* scales, const T* biases, size_t at,
                     typename Tile<T>::Pair (&to)[4]) {
  if constexpr (BITS > 0) {
    const unsigned* codes = pool + at / (32 / BITS);
    unsigned words[2] = {__ldg(codes), __ldg(codes + BITS / 8)};
    widen<T, BITS>(words, float(scales[at / GROUP]), float(biases[at / GROUP]), to);
  } else {
    Tile<T>::load(pool + at, to);
  }
}

// A warp writes one head, whose element lane + 32i is x[i], from `at` on.
template <typename T, int D, int BITS, int GROUP, typename Stored>
__device__ void write_head(const Stored* pool, const T* scales, const T* biases, size_t at, const float* x) {
  int lane = threadIdx.x % 32;
  if constexpr (BITS > 0) {
    constexpr int TOP = (1 << BITS) - 1, EACH = 32 / BITS;
    for (int first = 0; first < D / 32; first += GROUP / 32) {
      float low = x[first], high = 0;
      for (int i = first; i < first + GROUP / 32; i++) low = fminf(low, x[i]), high = fmaxf(high, x[i]);
      low = warp_reduce(low, [](float a, float b) { return fminf(a, b); });
      high = warp_reduce(high, [](float a, float b) { return fmaxf(a, b); });
      // The codes must be those of mx.quantize, or `direct` would change the answer. They count from
      // the extreme that is further from zero, in steps that reach zero exactly.
      bool upwards = fabsf(low) > high;
      float scale = fmaxf((high - low) / TOP, 1e-7f) * (upwards ? 1 : -1), bias = upwards ? low : high;
      if (float steps = roundf(bias / scale)) scale = bias / steps;
      else bias = 0;
      size_t group = (at + 32 * first) / GROUP;
      if (lane == 0) const_cast<T*>(scales)[group] = T(scale), const_cast<T*>(biases)[group] = T(bias);
      for (int i = first; i < first + GROUP / 32; i++) {
        float code = fminf(fmaxf(roundf((x[i] - bias) / scale), 0.f), float(TOP));
        unsigned word = unsigned(code) << lane % EACH * BITS;
        for (int gap = 1; gap < EACH; gap *= 2) word |= __shfl_xor_sync(~0u, word, gap);
        if (lane % EACH == 0) const_cast<Stored*>(pool)[(at + 32 * i + lane) / EACH] = word;
      }
    }
  } else {
#pragma unroll
    for (int i = 0; i < (D + 31) / 32; i++) {
      if (32 * i + lane < D) const_cast<Stored*>(pool)[at + 32 * i + lane] = T(x[i]);
    }
  }
}

// == store
// A warp takes one head of one token. It norms queries and keys and rotates their first TURNED
// elements, returns the queries, and writes keys and values into the pools. Attention reads those
// queries, so it runs after. With JOINED, the three inputs are one array that has all the heads,
// and with GATED, a gate follows each query head there.

constexpr int QUERIES = H * (1 + GATED), EACH = ((DK > DV ? DK : DV) + 31) / 32;
int head = blockIdx.y * 4 + threadIdx.x / 32, lane = threadIdx.x % 32;
size_t token = blockIdx.x;
if (head >= H + (LATENT ? 1 : 2) * KV || places[3 * token] < 0) return;  // padding has no place
bool is_value = head >= H + KV;
int kv = (head - H) % KV, size = is_value ? DV : DK;
const T* from = JOINED ? queries + (token * (QUERIES + 2 * KV) + (head < H ? head * (1 + GATED) : head - H + QUERIES)) * DK
                : head < H ? queries + (token * H + head) * DK
                           : (is_value ? values : keys) + (token * KV + kv) * size;
float x[EACH], squares = 0;
#pragma unroll
for (int i = 0; i < EACH; i++) {
  x[i] = lane + 32 * i < size ? float(from[lane + 32 * i]) : 0.f;
  squares += x[i] * x[i];
}
if (JOINED && !is_value) {
  float factor = rsqrtf(warp_sum(squares) / DK + EPS);
  auto normed = [&](float value, int at) { return NORM ? float(T(value * factor) * norm[head * DK + at]) : value; };
#pragma unroll
  for (int i = 0, at = lane; i < EACH; i++, at += 32) {
    if (at < DK) x[i] = normed(x[i], at);
    if (at >= TURNED) continue;
    int low = at < TURNED / 2 ? at : at - TURNED / 2, other = at == low ? at + TURNED / 2 : low;
    float cosine = tables[token * TURNED + low], sine = tables[token * TURNED + TURNED / 2 + low];
    x[i] = x[i] * cosine + normed(float(from[other]), other) * (at == low ? -sine : sine);
  }
}
if (head < H) {
  write_head<T, DK, 0, GROUP>(q, queries, queries, (token * H + head) * DK, x);
  return;
}
Side<T, KV, DK, DV, LATENT, BITS, GROUP> to(address_at(places + 3 * token + 1), layer[0], is_value, setup[0]);
size_t at = (size_t(kv) * setup[0] + places[3 * token]) * size;
if (is_value) write_head<T, DV, BITS, GROUP>(to.pool, to.scales, to.biases, at, x);
else write_head<T, DK, BITS, GROUP>(to.pool, to.scales, to.biases, at, x);

// == attend
// A warp takes a tile (up to 16 consecutive queries of one row, counted over tokens and the heads
// that share a KV head), one split of its keys, 16 at a time, and one PIECE of each value. The order
// of a head's dimensions doesn't matter to a dot product, so lanes take them as 16-byte loads
// deliver them. `reach` has the last position that each token sees.

using Math = Tile<T>;
using Pair = typename Math::Pair;
constexpr int G = H / KV, PIECES = (DV + PIECE - 1) / PIECE, RUNS = (DK + 31) / 32;
constexpr bool HELD = DK <= 256;  // longer queries don't fit in registers, and are read again
int width = setup[0], splits = setup[1], kv = blockIdx.y;
int item = blockIdx.x * 4 + threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
int first_value = item % PIECES * PIECE, split = item / PIECES % splits;
if (item / PIECES / splits >= tiles_shape[0]) return;
const int* tile = tiles + item / PIECES / splits * 4;
int first = tile[0], count = tile[1], pages = tile[3];
if (!count) return;
const int* table = page_tables + 2 * tile[2];

int position[2], last[2];
size_t query[2];
float sums[PIECE / 8][4] = {}, most[2] = {-1e30f, -1e30f}, total[2] = {};
for (int r = 0; r < 2; r++) {
  int flat = first + min(g + 8 * r, count - 1);
  position[r] = positions[flat / G], last[r] = reach[flat / G];
  query[r] = size_t(flat / G) * H + kv * G + flat % G;
  // A sink is a key with no value. One of the four lanes that share a query counts it.
  if (SINKS && !split) most[r] = float(sinks[kv * G + flat % G]) * LOG2E, total[r] = !t;
}
int low = WINDOW ? max(positions[first / G] - WINDOW + 1, 0) / 16 * 16 : 0;
int high = reach[(first + count - 1) / G] + 1;
int share = max((high - low + 16 * splits - 1) / (16 * splits), 2) * 16;
low += split * share;
high = min(high, low + share);

auto has_key = [&](int run) { return DK % 32 == 0 || run * 32 + t * 8 < DK; };
Pair queries[2][HELD ? RUNS : 1][4] = {};
#pragma unroll
for (int i = 0; HELD && i < 2 * RUNS; i++) {
  if (has_key(i / 2)) Math::load(q + query[i % 2] * DK + i / 2 * 32 + t * 8, queries[i % 2][i / 2]);
}

size_t page = address_at(table + 2 * (low / width % pages));
int own_layer = layer[0];
for (int key = low; key < high; key += 16) {
  Side<T, KV, DK, DV, LATENT, BITS, GROUP> keys(page, own_layer, false, width), values(page, own_layer, true, width);
  size_t at = size_t(kv) * width + key % width;
  page = address_at(table + 2 * ((key + 16) / width % pages));
  Pair k[2][RUNS][4] = {}, v[PIECE / 64][4][4] = {};
  auto read_key = [&](int i) {
    size_t from = (at + g + i % 2 * 8) * DK + i / 2 * 32 + t * 8;
    if (has_key(i / 2)) read_eight<T, BITS, GROUP>(keys.pool, keys.scales, keys.biases, from, k[i % 2][i / 2]);
  };
#pragma unroll
  for (int i = 0; HELD && i < 2 * RUNS; i++) read_key(i);
#pragma unroll
  for (int i = 0; i < PIECE / 16; i++) {
    int element = first_value + i / 4 * 64 + g * 8;
    size_t from = (at + 2 * t + i % 2 + i % 4 / 2 * 8) * (LATENT ? DK : DV) + element;
    if (DV % PIECE == 0 || element < DV) read_eight<T, BITS, GROUP>(values.pool, values.scales, values.biases, from, v[i / 4][i % 4]);
  }

  float scores[2][4] = {};
#pragma unroll
  for (int i = 0; i < 2 * RUNS; i++) {
    int c = i / 2, own = HELD ? c : 0, p = i % 2 * 2;
#pragma unroll
    for (int r = 0; !HELD && !p && r < 2; r++) {
      read_key(i + r);
      if (has_key(c)) Math::load(q + query[r] * DK + c * 32 + t * 8, queries[r][0]);
    }
    Pair a[4] = {queries[0][own][p], queries[1][own][p], queries[0][own][p + 1], queries[1][own][p + 1]};
    Math::multiply_add(scores[0], a, k[0][c][p], k[0][c][p + 1]);
    Math::multiply_add(scores[1], a, k[1][c][p], k[1][c][p + 1]);
  }

  auto scaled = [&](int r, int i) {
    int seen = key + 2 * t + i % 2 + i / 2 * 8;
    float score = scores[i / 2][2 * r + i % 2];
    score = SOFTCAP > 0 ? tanhf(score * SCALE / fmaxf(SOFTCAP, 1e-9f)) * (SOFTCAP * LOG2E) : score * (SCALE * LOG2E);
    return seen <= last[r] && (!WINDOW || position[r] - seen < WINDOW) ? score : -3e38f;
  };
  mix_values<T, PIECE>(scaled, v, sums, most, total);
}

#pragma unroll
for (int r = 0; r < 2; r++) {
  total[r] += __shfl_xor_sync(~0u, total[r], 1);
  total[r] += __shfl_xor_sync(~0u, total[r], 2);
}
#pragma unroll
for (int r = 0; r < 2; r++) {
  if (g + 8 * r >= count) continue;
  size_t part = query[r] * splits + split;
  if (t == 0 && !first_value) weight[part] = total[r] == 0 ? -3e38f : most[r] + log2f(total[r]);
  if (total[r] != 0) write_mixed<PIECE>(sums, r, total[r], out + part * DV, first_value, DV);
}

// == merge
// A block averages one query's splits, of which there are at most 32. An empty one wrote no part.
// With GATED, `qkv` is as the store kernel had it.

size_t query = blockIdx.x;
int splits = setup[1], lane = threadIdx.x % 32, element = min(int(threadIdx.x), DV - 1);
float mine = lane < splits ? weight[query * splits + lane] : -3e38f, most = mine;
for (int gap = 16; gap; gap /= 2) most = fmaxf(most, __shfl_xor_sync(~0u, most, gap));
mine = exp2f(mine - most);
float sum = 0, total = warp_sum(mine);
#pragma unroll
for (int split = 0; split < 32; split++) {
  float share = __shfl_sync(~0u, mine, split);
  sum += share * (share > 0 && split < splits ? float(parts[(query * splits + split) * DV + element]) : 0.f);
}
if (GATED) sum *= sigmoid(float(qkv[(query / H * 2 * (H + KV) + query % H * 2 + 1) * DK + element]));
if (threadIdx.x < DV) out[query * DV + element] = T(sum / total);
