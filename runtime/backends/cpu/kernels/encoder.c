// A bidirectional encoder's jobs: products with a bias and an activation, layer norms, and attention
// over whole texts. No sum's order depends on the other texts, so batching can't change a bit.

static void linear_job(const Call *p) {
  const struct UNALIGNED { const Weights *weights; int32_t bias, activation; } *job = arguments_of(p);
  Linear layer = {job->weights, floats_at(p, job->bias)};
  multiply_runs((Product){layer, p->a, 0, p->c, 0, &(Run){0, 0, p->m}, 1, job->activation}, p->m);
}

// A and C are laid out as in `add_norm_job`. The tables are the norm's weight and its bias.
static void add_layer_norm_rows(const void *context, long from, long to) {
  const Call *p = context;
  long width = p->k / 2, half = p->m * width;
  const float *weight = floats_at(p, 0), *bias = weight + width, eps = *(const float *)arguments_of(p);
  for (long at = from * width; at < to * width; at += width) {
    float *total = p->c + at, *normed = total + half;
    floats sums = {}, squares = {};
    for (long i = 0; i < width; i += LANES) {
      floats some = load_some(p->a + at + i, width - i) + load_some(p->a + half + at + i, width - i);
      store_some(total + i, some, width - i);
      sums += some;
    }
    float mean = sum_of_lanes(sums) / width;
    for (long i = 0; i < width; i++) normed[i] = total[i] - mean;
    for (long i = 0; i < width; i += LANES) {
      floats some = load_some(normed + i, width - i);
      squares += some * some;
    }
    float scale = 1 / sqrtf(sum_of_lanes(squares) / width + eps);
    for (long i = 0; i < width; i++) normed[i] = normed[i] * scale * weight[i] + bias[i];
  }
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
