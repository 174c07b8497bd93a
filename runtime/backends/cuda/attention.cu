// Writes and reads KV pages in place.
//
// `setup` holds a block's width and the number of splits. With BITS above 0, keys and values are
// affine codes, with a scale and a bias for each GROUP.

// One layer's keys or values in one block, each [KV, width, D]. segments.py has the layout.
template <typename T, int KV, int D, int BITS, int GROUP>
struct Side {
  using Stored = cuda::std::conditional_t<(BITS > 0), unsigned, T>;
  const Stored* pool;
  const T *scales, *biases;

  // `side` is twice the layer, and one more for values.
  __device__ Side(size_t block, int side, int width) {
    size_t elements = size_t(KV) * width * D, groups = BITS ? elements / GROUP : 0;
    size_t bytes = BITS ? elements * BITS / 8 : elements * sizeof(T);
    size_t start = block + side * (bytes + 2 * groups * sizeof(T));
    pool = reinterpret_cast<const Stored*>(start);
    scales = reinterpret_cast<const T*>(start + bytes), biases = scales + groups;
  }
};

// An address travels as two ints, the low one first.
__device__ inline size_t address_at(const int* halves) {
  return size_t(unsigned(halves[0])) | size_t(unsigned(halves[1])) << 32;
}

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
      float low = x[first], high = low;
      for (int i = first; i < first + GROUP / 32; i++) low = fminf(low, x[i]), high = fmaxf(high, x[i]);
      T bias = T(warp_reduce(low, [](float a, float b) { return fminf(a, b); }));
      high = warp_reduce(high, [](float a, float b) { return fmaxf(a, b); });
      T scale = T(fmaxf((high - float(bias)) / TOP, 1e-7f));
      size_t group = (at + 32 * first) / GROUP;
      if (lane == 0) const_cast<T*>(scales)[group] = scale, const_cast<T*>(biases)[group] = bias;
      for (int i = first; i < first + GROUP / 32; i++) {
        float code = fminf(fmaxf(rintf((x[i] - float(bias)) / float(scale)), 0.f), float(TOP));
        unsigned word = unsigned(code) << lane % EACH * BITS;
        for (int gap = 1; gap < EACH; gap *= 2) word |= __shfl_xor_sync(~0u, word, gap);
        if (lane % EACH == 0) const_cast<Stored*>(pool)[(at + 32 * i + lane) / EACH] = word;
      }
    }
  } else {
    for (int i = 0; i < D / 32; i++) const_cast<Stored*>(pool)[at + 32 * i + lane] = T(x[i]);
  }
}

// == store
// A warp takes one head of one token. It norms and rotates queries and keys, returns the queries,
// and writes keys and values into the pools. Attention reads those queries, so it runs after.

int head = blockIdx.x * 4 + threadIdx.x / 32, lane = threadIdx.x % 32;
size_t token = blockIdx.y;
if (head >= H + 2 * KV || places[3 * token] < 0) return;  // padding has no place
const T* from = qkv + (token * (H + 2 * KV) + head) * D;
float x[D / 32], squares = 0;
for (int i = 0; i < D / 32; i++) {
  x[i] = float(from[lane + 32 * i]);
  squares += x[i] * x[i];
}
if (NORM && head < H + KV) {
  float factor = rsqrtf(warp_sum(squares) / D + EPS);
  for (int i = 0; i < D / 32; i++) x[i] = float(T(x[i] * factor) * norm[head * D + lane + 32 * i]);
}
if (ROTATE && head < H + KV) {
  for (int i = 0; i < D / 64; i++) {
    float cosine = tables[token * D + lane + 32 * i];
    float sine = tables[token * D + D / 2 + lane + 32 * i];
    float low = x[i], high = x[i + D / 64];
    x[i] = low * cosine - high * sine;
    x[i + D / 64] = low * sine + high * cosine;
  }
}
if (head < H) {
  write_head<T, D, 0, GROUP>(q, qkv, qkv, (token * H + head) * D, x);
  return;
}
int side = 2 * layer[0] + (head >= H + KV);
Side<T, KV, D, BITS, GROUP> to(address_at(places + 3 * token + 1), side, setup[0]);
size_t at = (size_t((head - H) % KV) * setup[0] + places[3 * token]) * D;
write_head<T, D, BITS, GROUP>(to.pool, to.scales, to.biases, at, x);

// == attend
// A warp takes a tile (up to 16 consecutive queries of one row, counted over tokens and the heads
// that share a KV head), and one split of its keys, 16 at a time. The order of a head's dimensions
// doesn't matter to a dot product, so lanes take them as 16-byte loads deliver them.

using Math = Tile<T>;
using Pair = typename Math::Pair;
constexpr int G = H / KV;
int width = setup[0], splits = setup[1], kv = blockIdx.y;
int item = blockIdx.x * 4 + threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
int split = item % splits;
if (item / splits >= tiles_shape[0]) return;
const int* tile = tiles + item / splits * 4;
int first = tile[0], count = tile[1], pages = tile[3];
if (!count) return;
const int* table = page_tables + 2 * tile[2];

int position[2];
size_t query[2];
for (int r = 0; r < 2; r++) {
  int flat = first + min(g + 8 * r, count - 1);
  position[r] = positions[flat / G];
  query[r] = size_t(flat / G) * H + kv * G + flat % G;
}
int low = WINDOW ? max(positions[first / G] - WINDOW + 1, 0) / 16 * 16 : 0;
int high = positions[(first + count - 1) / G] + 1;
int share = max((high - low + 16 * splits - 1) / (16 * splits), 2) * 16;
low += split * share;
high = min(high, low + share);

Pair queries[2][D / 32][4];
#pragma unroll
for (int i = 0; i < D / 16; i++) Math::load(q + query[i % 2] * D + i / 2 * 32 + t * 8, queries[i % 2][i / 2]);

float sums[D / 8][4] = {}, most[2] = {-1e30f, -1e30f}, total[2] = {};
size_t page = address_at(table + 2 * (low / width % pages));
int side = 2 * layer[0];
for (int key = low; key < high; key += 16) {
  Side<T, KV, D, BITS, GROUP> keys(page, side, width), values(page, side + 1, width);
  size_t at = (size_t(kv) * width + key % width) * D;
  page = address_at(table + 2 * ((key + 16) / width % pages));
  Pair k[2][D / 32][4], v[D / 64][4][4];
#pragma unroll
  for (int i = 0; i < D / 16; i++) {
    size_t from = at + (g + i % 2 * 8) * D + i / 2 * 32 + t * 8;
    read_eight<T, BITS, GROUP>(keys.pool, keys.scales, keys.biases, from, k[i % 2][i / 2]);
  }
#pragma unroll
  for (int i = 0; i < D / 16; i++) {
    size_t from = at + (2 * t + i % 2 + i % 4 / 2 * 8) * D + i / 4 * 64 + g * 8;
    read_eight<T, BITS, GROUP>(values.pool, values.scales, values.biases, from, v[i / 4][i % 4]);
  }

  float scores[2][4] = {};
#pragma unroll
  for (int i = 0; i < D / 16; i++) {
    int c = i / 2, p = i % 2 * 2;
    Pair a[4] = {queries[0][c][p], queries[1][c][p], queries[0][c][p + 1], queries[1][c][p + 1]};
    Math::multiply_add(scores[0], a, k[0][c][p], k[0][c][p + 1]);
    Math::multiply_add(scores[1], a, k[1][c][p], k[1][c][p + 1]);
  }

  Pair weights[4];
#pragma unroll
  for (int r = 0; r < 2; r++) {
    float s[4], top = most[r];
#pragma unroll
    for (int i = 0; i < 4; i++) {
      int age = position[r] - (key + 2 * t + i % 2 + i / 2 * 8);
      bool visible = age >= 0 && (!WINDOW || age < WINDOW);
      s[i] = visible ? scores[i / 2][2 * r + i % 2] * (SCALE * 1.44269504f) : -3e38f;
      top = fmaxf(top, s[i]);
    }
    top = fmaxf(top, __shfl_xor_sync(~0u, top, 1));
    top = fmaxf(top, __shfl_xor_sync(~0u, top, 2));
    float fade = exp2f(most[r] - top);
    most[r] = top;
#pragma unroll
    for (int i = 0; i < 4; i++) s[i] = exp2f(s[i] - top);
    total[r] = total[r] * fade + s[0] + s[1] + s[2] + s[3];
    weights[r] = Math::pack(s[0], s[1]);
    weights[r + 2] = Math::pack(s[2], s[3]);
#pragma unroll
    for (int i = 0; i < D / 8; i++) sums[i][2 * r] *= fade, sums[i][2 * r + 1] *= fade;
  }
#pragma unroll
  for (int i = 0; i < D / 8; i++) {
    int c = i / 8, p = i % 8 / 2;
    Math::multiply_add(sums[i], weights, Math::zip(v[c][0][p], v[c][1][p], i % 2),
                       Math::zip(v[c][2][p], v[c][3][p], i % 2));
  }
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
  if (t == 0) weight[part] = total[r] > 0 ? most[r] + log2f(total[r]) : -3e38f;
  if (total[r] == 0) continue;
  float inverse = 1 / total[r];
#pragma unroll
  for (int i = 0; i < D / 32; i++) {
    AlignedVector<Out, 8> eight;
#pragma unroll
    for (int j = 0; j < 8; j++) eight[j] = Out(sums[i / 2 * 8 + j][2 * r + i % 2] * inverse);
    *reinterpret_cast<decltype(eight)*>(out + part * D + i / 2 * 64 + t * 16 + i % 2 * 8) = eight;
  }
}

// == merge
// A block averages one query's splits, of which there are at most 32. An empty one wrote no part.

size_t query = blockIdx.x;
int splits = setup[1], lane = threadIdx.x % 32;
float mine = lane < splits ? weight[query * splits + lane] : -3e38f, most = mine;
for (int gap = 16; gap; gap /= 2) most = fmaxf(most, __shfl_xor_sync(~0u, most, gap));
mine = exp2f(mine - most);
float sum = 0, total = warp_sum(mine);
#pragma unroll
for (int split = 0; split < 32; split++) {
  float share = __shfl_sync(~0u, mine, split);
  sum += share * (share > 0 ? parts[(query * splits + split) * D + threadIdx.x] : 0.f);
}
out[query * D + threadIdx.x] = T(sum / total);
