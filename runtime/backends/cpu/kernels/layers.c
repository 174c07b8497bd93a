// Takes tokens through consecutive decoder layers in one job, with the kernels that single jobs use.

// As layers.py fills it in.
typedef struct {
  Linear qkv, output, router;  // without a router, `feed` is one gated layer and its down projection
  Experts feed;
  const float *head_norm, *sinks;
  const float *norms[2], *output_norms[2];  // for attention's output, and then for that of `feed`
  float scale, eps, residual_scale;
  int32_t gated;
} Layer;

// The first table has one of these for each layer. `plan` and `rope` are offsets among the tables.
typedef struct UNALIGNED {
  const Layer *layer;
  int32_t plan, index, rope, turned;
} LayerCall;

static void feed_forward(const Layer *l, const float *x, long tokens, float *scratch, float *out) {
  if (l->router.weights) {
    multiply(l->router, x, tokens, scratch, 0);
    return mix_experts(&l->feed, x, scratch, tokens, out);
  }
  multiply(l->feed.gated, x, tokens, scratch, 0);
  multiply(l->feed.down, scratch, tokens, out, 0);
}

static void add_residual(const Layer *l, int nth, float *delta, long tokens, long width, float *h, float *x) {
  for (long i = 0; l->residual_scale != 1 && i < tokens * width; i++) delta[i] *= l->residual_scale;
  add_norm(&(AddNorm){h, delta, l->norms[nth], l->output_norms[nth], h, x, width, l->eps}, tokens);
}

static void self_attention(const Call *p, const LayerCall *call, const float *x, float *scratch, float *out) {
  const Layer *l = call->layer;
  long tokens = p->m, qkv_width = l->qkv.weights->outputs;
  float *mixed = scratch + tokens * qkv_width;
  multiply(l->qkv, x, tokens, scratch, 0);
  attend((Attention){(const Plan *)(tables_of(p) + call->plan), call->index, 1, l->gated, call->turned,
                     l->scale, l->eps, floats_at(p, call->rope), l->head_norm, l->sinks, scratch,
                     qkv_width, tokens, mixed});
  multiply(l->output, mixed, tokens, out, 0);
}

static long scratch_width(const Layer *l) {
  long feed = (l->router.weights ? l->router : l->feed.gated).weights->outputs;
  return MAX(feed, l->qkv.weights->outputs + l->output.weights->inputs);
}

// A and C both have all tokens' residuals, and then all their norms.
static void layers_job(const Call *p) {
  const LayerCall *calls = (const LayerCall *)tables_of(p);
  long count = *(const int32_t *)arguments_of(p), tokens = p->m, width = p->k / 2, widest = 0;
  for (long at = 0; at < count; at++) widest = MAX(widest, scratch_width(calls[at].layer));
  float *h = memcpy(p->c, p->a, tokens * p->k * sizeof(float)), *x = h + tokens * width;
  float *delta = allocate(tokens * (width + widest) * sizeof(float)), *scratch = delta + tokens * width;
  for (const LayerCall *call = calls; call < calls + count; call++) {
    self_attention(p, call, x, scratch, delta);
    add_residual(call->layer, 0, delta, tokens, width, h, x);
    feed_forward(call->layer, x, tokens, scratch, delta);
    add_residual(call->layer, 1, delta, tokens, width, h, x);
  }
  free(delta);
}

// One rank's shard of a layer's attention, or of its `feed`. A has the residuals, and the sum of all
// ranks' C has the next ones: one rank adds A to its part.
static void half_layer_job(const Call *p) {
  const struct UNALIGNED { LayerCall call; const float *norm; int32_t is_feed, adds_residual; } *job = arguments_of(p);
  const Layer *l = job->call.layer;
  long tokens = p->m, width = p->k;
  float *x = allocate(tokens * (width + scratch_width(l)) * sizeof(float)), *scratch = x + tokens * width;
  for (long at = 0; at < tokens * width; at += width) rms_norm(p->a + at, job->norm, l->eps, width, x + at);
  if (job->is_feed) {
    feed_forward(l, x, tokens, scratch, p->c);
  } else {
    self_attention(p, &job->call, x, scratch, p->c);
  }
  // Two loops, so that the product is rounded as it is when a layer runs part by part.
  for (long i = 0; i < tokens * width; i++) p->c[i] *= l->residual_scale;
  if (job->adds_residual)
    for (long i = 0; i < tokens * width; i++) p->c[i] += p->a[i];
  free(x);
}
