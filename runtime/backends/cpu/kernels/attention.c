// Writes a forward's keys and values, and attends over them where they lie: in pages or in slabs.
//
// Keys are taken in chunks that start at fixed positions, and each sum has one order. So a query's
// result doesn't depend on its neighbours, on the layout, or on how its prompt was cut into forwards.

// The tables of a plan, as attention.py writes them. Offsets count words from the plan's start.
typedef struct UNALIGNED {
  int32_t heads, kv_heads, window, band, latent;  // a window or a band that is absent is huge
  float softcap;
  int32_t rows, reach;  // the offset of the last position that each token sees, or 0
} Plan;

typedef struct UNALIGNED {
  Codec keys, values;
  int32_t first, start, size;     // its first token's index and position, and its tokens
  int32_t width, count, blocks;  // tokens in a block, its blocks, and the offset of their addresses
} KvRow;

typedef struct UNALIGNED { char *address; } Block;

typedef struct {
  const Plan *plan;
  int32_t layer;
  int32_t writes;  // a token has its key and value heads after its query heads. See ONLY_WRITES
  int32_t gated;   // each query head is followed by a gate for its output
  int32_t turned;  // RoPE turns this many of a head's dimensions
  float scale, eps;
  const float *rope;  // each token's cosines and then its sines
  const float *norm, *sinks;
  const float *x;
  long x_width, tokens;
  float *out, *queries;
  long tile;  // queries that go over the keys together
} Attention;

enum { CHUNK = 64, MOST_QUERIES = 48 };
enum { ONLY_WRITES = 2 };  // nothing is attended to, and `out` stays unset

INLINE const KvRow *rows_of(const Plan *plan) { return (const KvRow *)(plan + 1); }

// A position lies in block position / width % count. A block has each layer's keys and then its values.
static Encoded locate(const Attention *a, const KvRow *row, const Codec *side, long head, long position) {
  const Block *blocks = (const Block *)((const int32_t *)a->plan + row->blocks);
  long count = a->plan->kv_heads * (long)row->width, keys = encoded_size(&row->keys);
  long both = keys + (a->plan->latent ? 0 : encoded_size(&row->values));
  char *first = blocks[position / row->width % row->count].address;
  first += count * (a->layer * both + (side == &row->keys ? 0 : keys));
  return encoded_at(side, first, count, head * row->width + position % row->width);
}

// ---- Writing.

// `head` counts the query heads and then the key heads.
static void norm_and_rotate(const Attention *a, long token, long head, long dim, const float *x, float *out) {
  if (a->norm) rms_norm(x, a->norm + head * dim, a->eps, dim, out);
  else memcpy(out, x, dim * sizeof(float));
  long half = a->turned / 2;
  const float *cos = a->rope + token * a->turned, *sin = cos + half;
  for (long i = 0; i < half; i++) {
    float low = out[i], high = out[half + i];
    out[i] = low * cos[i] - high * sin[i], out[half + i] = low * sin[i] + high * cos[i];
  }
}

static void write_tokens(const void *context, long from, long to) {
  const Attention *a = context;
  const Plan *plan = a->plan;
  for (const KvRow *row = rows_of(plan); row < rows_of(plan) + plan->rows; row++) {
    long dim = row->keys.dim, step = dim << a->gated;
    for (long token = MAX(from, row->first); token < MIN(to, row->first + row->size); token++) {
      const float *x = a->x + token * a->x_width, *keys = x + plan->heads * step;
      const float *values = keys + plan->kv_heads * dim;
      for (long head = 0; head < plan->heads; head++) {
        norm_and_rotate(a, token, head, dim, x + head * step, a->queries + (token * plan->heads + head) * dim);
      }
      for (long head = 0, position = row->start + token - row->first; a->writes && head < plan->kv_heads; head++) {
        float key[dim];
        norm_and_rotate(a, token, plan->heads + head, dim, keys + head * dim, key);
        encode(&row->keys, key, locate(a, row, &row->keys, head, position));
        if (plan->latent) continue;
        encode(&row->values, values + head * row->values.dim, locate(a, row, &row->values, head, position));
      }
    }
  }
}

// ---- Reading. A tile is some of the queries of one row that share a KV head.

// How many positions from this one on lie together, up to `end`.
INLINE long run_length(const KvRow *row, long position, long end) {
  return MIN(end - position, row->width - position % row->width);
}

static void prefetch_side(const Attention *a, const KvRow *row, const Codec *side, long head, long begin, long end) {
  for (long count; begin < end; begin += count) {
    Encoded at = locate(a, row, side, head, begin);
    count = run_length(row, begin, end);
    prefetch(at.codes, count * code_size(side));
    prefetch(at.scales, count * scale_count(side) * sizeof(float));
    if (!side->levels) prefetch(at.biases, count * scale_count(side) * sizeof(float));
  }
}

// Scores each query against the keys from `begin` to `end`, which lie in one chunk.
static void score_keys(const Attention *a, const KvRow *row, long head, long begin, long end, long last,
                       const float *queries, long count, float scores[][CHUNK]) {
  long dim = row->keys.dim, is_plain = row->keys.bits == 32;
  _Alignas(64) float turned[dim * WIDTH], decoded[dim * WIDTH];
  for (long first = begin / WIDTH * WIDTH; first < end; first += WIDTH) {
    const float *keys[WIDTH];
    long from = MAX(begin, first), to = MIN(end, first + WIDTH);
    if (!a->plan->latent) prefetch_side(a, row, &row->values, head, from, to);
    prefetch_side(a, row, &row->keys, head, first + CHUNK, MIN(last, first + CHUNK + WIDTH));
    for (long position = from, size; position < to; position += size) {
      Encoded at = locate(a, row, &row->keys, head, position);
      float *own = is_plain ? (float *)at.codes : decoded + (position - first) * dim;
      size = run_length(row, position, to);
      if (!is_plain) decode(&row->keys, at, size, own, dim);
      for (long i = 0; i < size; i++) keys[position - first + i] = own + i * dim;
    }
    for (long i = 0; i < WIDTH; i++) keys[i] = keys[MIN(MAX(i, from - first), to - first - 1)];
    for (long i = 0; i < WIDTH; i += 8) transpose(keys + i, 0, dim, turned + i, WIDTH);
    multiply_strip((Strip){queries, turned, scores[0] + first % CHUNK, dim, WIDTH, CHUNK, dim}, count);
  }
}

// One query's softmax so far.
typedef struct {
  floats total;
  float top;
  int32_t low, high;  // the first and last positions that it sees
} Softmax;

// Turns a chunk's scores into weights, and scales down what was `mixed` before if the top has risen.
static void weigh(Softmax *s, float *scores, int base, float softcap, float *mixed, long width) {
  floats own[CHUNK / LANES], tops = splat(s->top);
  ints lanes;
  UNROLLED for (int lane = 0; lane < LANES; lane++) lanes[lane] = lane;
  UNROLLED for (int i = 0; i < CHUNK / LANES; i++) {
    ints positions = lanes + (base + i * LANES), seen = (positions >= s->low) & (positions <= s->high);
    floats x = ((floats *)scores)[i];
    if (softcap) x = softcap - 2 * softcap / (1.f + exponential(x * (2 / softcap)));  // by tanh
    tops = larger(own[i] = choose(seen, x, splat(-INFINITY)), tops);
  }
  float top = largest_lane(tops);
  if (top > s->top) {
    floats factor = softmax_weight(splat(s->top - top));
    for (long i = 0; i < width; i += LANES) *(floats *)(mixed + i) *= factor;
    s->total *= factor, s->top = top;
  }
  UNROLLED for (int i = 0; i < CHUNK / LANES; i++) s->total += ((floats *)scores)[i] = softmax_weight(own[i] - top);
}

// Adds the values from `begin` to `end` by their weights. `mixed` has rows of `width`.
static void mix_values(const Attention *a, const KvRow *row, long head, long begin, long end,
                       float weights[][CHUNK], long count, float *mixed, long width) {
  const Codec *side = a->plan->latent ? &row->keys : &row->values;
  int in_place = side->bits == 32 && side->dim >= width;
  long stride = in_place ? side->dim : MAX(side->dim, width);
  _Alignas(64) float decoded[CHUNK * stride];
  if (side->dim < width) memset(decoded, 0, sizeof decoded);
  for (long size; begin < end; begin += size) {
    Encoded at = locate(a, row, side, head, begin);
    size = run_length(row, begin, end);
    if (!in_place) decode(side, at, size, decoded, stride);
    const float *own = weights[0] + begin % CHUNK, *values = in_place ? (float *)at.codes : decoded;
    for (long i = 0; i < width; i += WIDTH) {
      multiply_strip((Strip){own, values + i, mixed + i, CHUNK, stride, width, size, GO_ON}, count);
    }
  }
}

static void attend_tile(const Attention *a, const KvRow *row, long kv_head, long first, long count) {
  const Plan *plan = a->plan;
  long group = plan->heads / plan->kv_heads, dim = row->keys.dim, value_dim = row->values.dim;
  long width = PIECES(value_dim, WIDTH) * WIDTH, from = INT32_MAX, to = 0;
  _Alignas(64) float queries[count * dim], mixed[count * width], scores[count][CHUNK];
  Softmax softmaxes[count];
  memset(mixed, 0, sizeof mixed), memset(scores, 0, sizeof scores);
  for (long i = 0; i < count; i++) {
    long own = (first + i) / group, token = row->first + own, position = row->start + own;
    long head = kv_head * group + (first + i) % group;
    long reach = plan->reach ? ((const int32_t *)plan)[plan->reach + token] : position;
    Softmax *s = softmaxes + i;
    *s = (Softmax){{a->sinks != 0}, a->sinks ? MAX(a->sinks[head], -1e30f) : -1e30f};
    s->low = MAX(position - MIN(plan->window - 1, plan->band), 0), s->high = MIN(reach, position + plan->band);
    from = MIN(from, s->low), to = MAX(to, s->high + 1);
    const float *query = a->queries + (token * plan->heads + head) * dim;
    for (long at = 0; at < dim; at++) queries[i * dim + at] = query[at] * a->scale;
  }
  prefetch_side(a, row, &row->keys, kv_head, from, MIN(to, from + CHUNK));
  for (long base = from / CHUNK * CHUNK; base < to; base += CHUNK) {
    long begin = MAX(from, base), end = MIN(to, base + CHUNK);
    score_keys(a, row, kv_head, begin, end, to, queries, count, scores);
    for (long i = 0; i < count; i++) weigh(softmaxes + i, scores[i], base, plan->softcap, mixed + i * width, width);
    mix_values(a, row, kv_head, begin, end, scores, count, mixed, width);
  }
  for (long i = 0; i < count; i++) {
    long token = row->first + (first + i) / group, head = kv_head * group + (first + i) % group;
    float *out = a->out + (token * plan->heads + head) * value_dim, share = 1 / sum_of_lanes(softmaxes[i].total);
    for (long at = 0; at < value_dim; at++) out[at] = mixed[i * width + at] * share;
    restore(&row->values, out);
    const float *gate = a->x + token * a->x_width + (2 * head + 1) * dim;
    for (long at = 0; a->gated && at < value_dim; at++) out[at] /= 1 + expf(-gate[at]);
  }
}

// The items are each KV head's tiles in turn.
static long tiles_of_head(const Attention *a) {
  long tiles = 0, group = a->plan->heads / a->plan->kv_heads;
  for (long at = 0; at < a->plan->rows; at++) tiles += PIECES(rows_of(a->plan)[at].size * group, a->tile);
  return tiles;
}

static void attend_tiles(const void *context, long from, long to) {
  const Attention *a = context;
  const Plan *plan = a->plan;
  long tiles = tiles_of_head(a), group = plan->heads / plan->kv_heads;
  for (long head = from / tiles, item = head * tiles; item < to; head++) {
    for (const KvRow *row = rows_of(plan); row < rows_of(plan) + plan->rows; row++) {
      for (long first = 0, all = row->size * group; first < all; first += a->tile, item++) {
        if (from <= item && item < to) attend_tile(a, row, head, first, MIN(a->tile, all - first));
      }
    }
  }
}

// Takes an attention whose last two members are still to be set.
static void attend(Attention a) {
  const Plan *plan = a.plan;
  long width = plan->heads * rows_of(plan)->keys.dim;
  double pairs = 0;
  for (const KvRow *row = rows_of(plan); row < rows_of(plan) + plan->rows; row++) {
    pairs += (row->size + 4.0) * MIN(row->start + row->size, plan->window);
  }
  a.queries = allocate(a.tokens * width * sizeof(float));
  parallel(write_tokens, &a, a.tokens, 1, 32 * a.x_width);
  // A smaller tile reads the same keys again, so it is only for threads that would be idle.
  for (a.tile = MOST_QUERIES; a.tile > 1 && tiles_of_head(&a) * plan->kv_heads < pool.threads;) a.tile /= 2;
  long items = tiles_of_head(&a) * plan->kv_heads;
  if (a.writes != ONLY_WRITES) parallel(attend_tiles, &a, items, 1, 2 * pairs * width / items);
  free(a.queries);
}

static void attend_job(const Call *p) {
  const struct UNALIGNED {
    int32_t layer, writes, gated, turned;
    float scale, eps;
    int32_t rope, norm, sinks;
  } *job = arguments_of(p);
  attend((Attention){(const Plan *)tables_of(p), job->layer, job->writes, job->gated, job->turned,
                     job->scale, job->eps, floats_at(p, job->rope), floats_at(p, job->norm),
                     floats_at(p, job->sinks), p->a, p->k, p->m, p->c});
}
