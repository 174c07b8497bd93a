// Functions of single rows: gated activations, softmax and RMS norms.

enum { SILU = 1, GELU, CLAMPED, EXACT_GELU };

// Products and rows share one copy of this, so that they round alike.
static __attribute__((noinline)) floats activate(floats gate, floats up, int activation) {
  if (activation == SILU) return silu(gate) * up;
  if (activation == GELU) {  // by tanh
    return gate / (1.f + exponential(gate * (-1.5957691f - 0.07135481f * gate * gate))) * up;
  }
  if (activation == EXACT_GELU) {  // by Abramowitz and Stegun's 7.1.26, which gives erf to 1.5e-7
    floats t = 1.f / (1.f + 0.23164189f * magnitude(gate)), series = splat(0.5307027145f);
    const float terms[] = {-0.7265760135f, 0.7107068705f, -0.142248368f, 0.127414796f};
    UNROLLED for (int i = 0; i < 4; i++) series = series * t + terms[i];
    floats tail = series * t * exponential(larger(splat(-40.f), -0.5f * gate * gate));
    return gate * choose(gate < 0.f, tail, 1.f - tail) * up;
  }
  gate = -larger(splat(-7.f), -gate), up = -larger(splat(-7.f), -larger(splat(-7.f), up));
  return gate / (1.f + exponential(-1.702f * gate)) * (up + 1.f);
}

// A row of `both` has the gate and the up projection side by side, each a whole number of vectors.
typedef struct {
  const floats *both;
  floats *out;
  long vectors;
  int activation;
} Halves;

static void activate_rows(const void *context, long from, long to) {
  const Halves *p = context;
  for (long row = from, count = p->vectors; row < to; row++) {
    const floats *in = p->both + 2 * row * count;
    for (long i = 0; i < count; i++) p->out[row * count + i] = activate(in[i], in[count + i], p->activation);
  }
}

static void activate_halves(const float *both, long rows, long width, int activation, float *out) {
  parallel(activate_rows, &(Halves){(const floats *)both, (floats *)out, width / LANES, activation}, rows, 1, 16 * width);
}

// A's rows are a whole number of vectors.
static void softmax_rows(const void *context, long from, long to) {
  const Call *p = context;
  for (long row = from, count = p->k / LANES; row < to; row++) {
    const floats *in = (const floats *)(p->a + row * p->lda);
    floats *out = (floats *)(p->c + row * p->ldc), tops = in[0], sums = {};
    for (long i = 1; i < count; i++) tops = larger(in[i], tops);
    float top = largest_lane(tops);
    for (long i = 0; i < count; i++) sums += out[i] = softmax_weight(in[i] - top);
    float share = 1 / sum_of_lanes(sums);
    for (long i = 0; i < count; i++) out[i] *= share;
  }
}

static __attribute__((noinline)) void rms_norm(const float *x, const float *weight, float eps,
                                               long width, float *out) {
  floats squares = {};
  long i = 0;
  for (; i + LANES <= width; i += LANES) squares += *(floats *)(x + i) * *(floats *)(x + i);
  float sum = sum_of_lanes(squares);
  for (; i < width; i++) sum += x[i] * x[i];
  float scale = 1 / sqrtf(sum / width + eps);
  for (i = 0; i < width; i++) out[i] = x[i] * scale * weight[i];
}

// total = residual + delta, and normed is its norm. With a `delta_weight`, delta is normed first.
typedef struct {
  const float *residual, *delta, *weight, *delta_weight;
  float *total, *normed;
  long width;
  float eps;
} AddNorm;

static void add_norm_rows(const void *context, long from, long to) {
  const AddNorm *p = context;
  for (long at = from * p->width; at < to * p->width; at += p->width) {
    const float *delta = p->delta + at;
    if (p->delta_weight) {
      rms_norm(delta, p->delta_weight, p->eps, p->width, p->normed + at);
      delta = p->normed + at;
    }
    for (long i = 0; i < p->width; i++) p->total[at + i] = p->residual[at + i] + delta[i];
    rms_norm(p->total + at, p->weight, p->eps, p->width, p->normed + at);
  }
}

static void add_norm(const AddNorm *p, long rows) { parallel(add_norm_rows, p, rows, 1, 8 * p->width); }

// A has all the residuals and then all the deltas, and C all the totals and then all their norms.
static void add_norm_job(const Call *p) {
  const struct UNALIGNED { int32_t weight, delta_weight; float eps; } *job = arguments_of(p);
  long width = p->k / 2, half = p->m * width;
  const float *weight = floats_at(p, job->weight), *delta_weight = floats_at(p, job->delta_weight);
  add_norm(&(AddNorm){p->a, p->a + half, weight, delta_weight, p->c, p->c + half, width, job->eps}, p->m);
}
