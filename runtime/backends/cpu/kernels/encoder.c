// A bidirectional encoder's jobs: products with a bias, layer norms, feed-forward parts, and attention
// over whole texts. No sum's order depends on the other texts, so batching can't change a bit.

static void linear_job(const Call *p) {
  const struct UNALIGNED { const Weights *weights; int32_t bias; } *job = arguments_of(p);
  multiply((Linear){job->weights, floats_at(p, job->bias)}, p->a, p->m, p->c, 0);
}

// The norm's bias follows its weight.
typedef struct {
  const float *x, *weight;
  float *normed;
  long width;
  float eps;
} LayerNorm;

static void layer_norm_rows(const void *context, long from, long to) {
  const LayerNorm p = *(const LayerNorm *)context;
  for (long row = from, width = p.width; row < to; row++) {
    const float *x = p.x + row * width, *bias = p.weight + width;
    float *normed = p.normed + row * width;
    floats sums = {}, squares = {};
    for (long i = 0; i < width; i += LANES) sums += load_some(x + i, width - i);
    float mean = sum_of_lanes(sums) / width;
    _Pragma("omp simd") for (long i = 0; i < width; i++) normed[i] = x[i] - mean;
    for (long i = 0; i < width; i += LANES) {
      floats some = load_some(normed + i, width - i);
      squares += some * some;
    }
    float scale = 1 / sqrtf(sum_of_lanes(squares) / width + p.eps);
    _Pragma("omp simd") for (long i = 0; i < width; i++) normed[i] = normed[i] * scale * p.weight[i] + bias[i];
  }
}

// The tables start with the norm's weight.
static void layer_norm(const Call *p, const float *x, long rows, float eps, float *normed) {
  parallel(layer_norm_rows, &(LayerNorm){x, floats_at(p, 0), normed, p->k, eps}, rows, 1, 8 * p->k);
}

// ---- What follows attention in a layer. A has attention's results, and C the residual, which it adds to.

typedef struct UNALIGNED {
  struct UNALIGNED { const Weights *weights; int32_t bias; } output, up, down;
  float eps;
  int16_t activation, norms_residual;
} AfterAttention;

static void feed_rows(const void *context, long from, long to) {
  const Call *p = context;
  const AfterAttention *job = arguments_of(p);
  long width = p->k, rows = to - from, inner = job->down.weights->inputs, wide = job->up.weights->outputs;
  float *h = p->c + from * width, *scratch = allocate(rows * (width + wide + inner) * sizeof(float));
  float *x = job->norms_residual ? h : scratch, *up = scratch + rows * width, *activated = up;
#define PROJECT(name, in, out, activation, adds) \
  multiply_runs((Product){{job->name.weights, floats_at(p, job->name.bias)}, in, 0, out, 0, &(Run){0, 0, rows}, 1, activation, adds}, rows)
  PROJECT(output, p->a + from * width, h, 0, 1);
  layer_norm(p, h, rows, job->eps, x);
  PROJECT(up, x, up, wide == inner ? job->activation : 0, 0);
  if (wide > inner) {  // it is gated
    activated += rows * wide;
    activate_halves(up, rows, inner, job->activation, activated);
  }
  PROJECT(down, activated, h, 0, 1);
  free(scratch);
}

// A thread takes each of its blocks through every step, so that their rows stay in its own cache.
static void feed_blocks(const void *context, long from, long to) {
  long blocks = PIECES(to - from, BLOCK_ROWS), size = PIECES(PIECES(to - from, blocks), TALL_ROWS) * TALL_ROWS;
  for (; from < to; from += size) feed_rows(context, from, MIN(from + size, to));
}

// With too few rows for that, the threads share each step.
static void after_attention_job(const Call *p) {
  if (p->m < 2 * BLOCK_ROWS * pool.threads) feed_rows(p, 0, p->m);
  else parallel(feed_blocks, p, p->m, LEAST_TALL, LEAST_SHARED);
}

// ---- Attention. A has each token's queries, keys and values.

// The table has one for each text: its rows in A, and those of them whose results are wanted.
typedef struct UNALIGNED { int32_t start, end, first, last; } Text;
typedef struct UNALIGNED { int32_t texts, heads, band; } WholeAttention;

// Turns the scores from `from` to `to` into weights, and returns their sum. The query sees the keys
// from `low` up to `high`.
static float weigh_whole(float *scores, long from, long to, long low, long high) {
  for (long at = from; at < low; at++) scores[at] = -INFINITY;
  for (long at = high; at < to; at++) scores[at] = -INFINITY;
  floats tops = splat(-INFINITY), sums = {};
  for (long at = from; at < to; at += LANES) tops = larger(*(floats *)(scores + at), tops);
  float top = largest_lane(tops);
  for (long at = from; at < to; at += LANES) {
    sums += *(floats *)(scores + at) = softmax_weight(*(floats *)(scores + at) - top);
  }
  return sum_of_lanes(sums);
}

static void attend_head(const Call *p, const Text *text, long head) {
  const WholeAttention *job = arguments_of(p);
  long dim = p->n / job->heads, wide = PIECES(dim, WIDTH) * WIDTH, band = job->band;
  long length = text->end - text->start, padded = PIECES(length, WIDTH) * WIDTH;
  long first = text->first - text->start, last = text->last - text->start;
  const float *q = p->a + text->start * p->lda + head * dim, *k = q + p->n, *v = k + p->n;
  // `keys` has each WIDTH of them transposed and scaled. `values` are padded to whole strips.
  float *keys = allocate((padded * (dim + wide) + MOST_QUERIES * (padded + wide)) * sizeof(float));
  float *values = keys + padded * dim, *scores = values + padded * wide, *mixed = scores + MOST_QUERIES * padded;
  float scale = 1 / sqrtf(dim), totals[MOST_QUERIES];
  for (long base = MAX(first - band, 0) / WIDTH * WIDTH; base < MIN(last + band, length); base += WIDTH) {
    const float *rows[WIDTH];
    for (long at = base; at < MIN(base + WIDTH, length); at++) {
      for (long part = 0; part < 3; part++) prefetch(q + at * p->lda + part * p->n, (dim + LINE - 1) * sizeof(float));
    }
    for (long i = 0; i < WIDTH; i++) rows[i] = k + MIN(base + i, length - 1) * p->lda;
    for (long i = 0; i < WIDTH; i += 8) transpose(rows + i, 0, dim, keys + base * dim + i, WIDTH);
    for (long i = 0; i < dim * WIDTH; i++) keys[base * dim + i] *= scale;
    for (long at = base; at < MIN(base + WIDTH, length); at++) {
      for (long i = 0; i < wide; i += LANES) {
        *(floats *)(values + at * wide + i) = load_some(v + at * p->lda + i, MAX(dim - i, 0));
      }
    }
  }
  for (long count; first < last; first += count) {
    count = MIN(MOST_QUERIES, last - first);
    long from = MAX(first - band, 0) / WIDTH * WIDTH, end = MIN(first + count + band, length);
    long to = PIECES(end, WIDTH) * WIDTH;
    for (long base = from; base < to; base += WIDTH) {
      multiply_strip((Strip){q + first * p->lda, keys + base * dim, scores + base, p->lda, WIDTH, padded, dim}, count);
    }
    for (long i = 0; i < count; i++) {
      totals[i] = weigh_whole(scores + i * padded, from, to, first + i - band, MIN(first + i + band + 1, end));
    }
    for (long i = 0; i < wide; i += WIDTH) {
      multiply_strip((Strip){scores + from, values + from * wide + i, mixed + i, padded, wide, wide, end - from}, count);
    }
    for (long i = 0; i < count; i++) {
      float *out = p->c + (text->start + first + i) * p->ldc + head * dim, share = 1 / totals[i];
      for (long at = 0; at < dim; at++) out[at] = mixed[i * wide + at] * share;
    }
  }
  free(keys);
}

// The items are each head's texts in turn.
static void attend_heads(const void *context, long from, long to) {
  const Call *p = context;
  long texts = ((const WholeAttention *)arguments_of(p))->texts;
  for (long item = from; item < to; item++) attend_head(p, (const Text *)tables_of(p) + item % texts, item / texts);
}

static void attend_whole_job(const Call *p) {
  const WholeAttention *job = arguments_of(p);
  double length = (double)p->m / job->texts;
  parallel(attend_heads, p, job->texts * job->heads, 1, 3 * length * length * p->n / job->heads);
}
