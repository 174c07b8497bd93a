// Mixtures of experts: routes tokens, groups them by expert, and takes each group through products.

typedef struct {
  Linear gated, down;
  int32_t count;       // experts for each token
  int32_t normalised;  // their shares add up to 1
} Experts;

// Pairs of a token and an expert, in the order of the experts.
typedef struct {
  Run *runs;
  long run_count;
  int32_t *sources, *places;  // each place's token, and each pair's place
} Grouping;

static Grouping group_pairs(const int32_t *chosen, long pairs, int count, int experts) {
  Grouping g = {allocate(experts * sizeof(Run) + 2 * pairs * sizeof(int32_t))};
  g.sources = (int32_t *)(g.runs + experts), g.places = g.sources + pairs;
  int32_t next[experts];
  memset(next, 0, sizeof next);
  for (long pair = 0; pair < pairs; pair++) next[chosen[pair]]++;
  for (int expert = 0, first = 0; expert < experts; expert++) {
    int rows = next[expert];
    if (rows) g.runs[g.run_count++] = (Run){expert, first, rows};
    next[expert] = first, first += rows;
  }
  for (long pair = 0; pair < pairs; pair++) g.sources[g.places[pair] = next[chosen[pair]]++] = pair / count;
  return g;
}

// Returns a row for each place, to be freed. Without a `down` layer, these are the first one's outputs.
static float *run_experts(const Experts *e, const Grouping *g, const float *x, long pairs) {
  float *hidden = allocate(pairs * e->gated.weights->outputs * sizeof(float));
  multiply_runs((Product){e->gated, x, g->sources, hidden, 0, g->runs, g->run_count}, pairs);
  if (!e->down.weights) return hidden;
  float *out = allocate(pairs * e->down.weights->outputs * sizeof(float));
  multiply_runs((Product){e->down, hidden, 0, out, 0, g->runs, g->run_count}, pairs);
  free(hidden);
  return out;
}

static void route(const Experts *e, const float *logits, int32_t *chosen, float *shares) {
  int experts = e->gated.weights->experts;
  char taken[experts];
  memset(taken, 0, experts);
  for (int nth = 0; nth < e->count; nth++) {
    int best = -1;
    for (int i = 0; i < experts; i++) best = !taken[i] && (best < 0 || logits[i] > logits[best]) ? i : best;
    taken[chosen[nth] = best] = 1;
  }
  float top = logits[chosen[0]], total = 0;
  for (int i = 0; i < experts; i++) total += taken[i] || !e->normalised ? expf(logits[i] - top) : 0;
  for (int nth = 0; nth < e->count; nth++) shares[nth] = expf(logits[chosen[nth]] - top) / total;
}

// Sums each token's best experts by their shares.
static __attribute__((noinline)) void mix_experts(const Experts *e, const float *x, const float *logits,
                                                  long tokens, float *out) {
  long pairs = tokens * e->count, experts = e->gated.weights->experts, width = e->down.weights->outputs;
  int32_t *chosen = allocate(pairs * sizeof(int32_t));
  float *shares = allocate(pairs * sizeof(float));
  for (long at = 0; at < tokens; at++) {
    route(e, logits + at * experts, chosen + at * e->count, shares + at * e->count);
  }
  Grouping g = group_pairs(chosen, pairs, e->count, experts);
  float *each = run_experts(e, &g, x, pairs);
  memset(out, 0, tokens * width * sizeof(float));
  for (long pair = 0; pair < pairs; pair++) {
    float *restrict sum = out + pair / e->count * width, *own = each + g.places[pair] * width;
    for (long i = 0; i < width; i++) sum[i] += shares[pair] * own[i];
  }
  free(each), free(g.runs), free(shares), free(chosen);
}

// The table has each token's logits if it `routes`. Otherwise it has the chosen experts, and C gets
// the output of each.
static void experts_job(const Call *p) {
  struct UNALIGNED { Experts experts; int32_t routes; } job;
  memcpy(&job, arguments_of(p), sizeof job);
  Experts e = job.experts;
  if (job.routes) return mix_experts(&e, p->a, floats_at(p, 0), p->m, p->c);
  long pairs = (long)p->m * e.count, width = p->n / e.count;
  Grouping g = group_pairs(tables_of(p), pairs, e.count, e.gated.weights->experts);
  float *each = run_experts(&e, &g, p->a, pairs);
  for (long pair = 0; pair < pairs; pair++) {
    memcpy(p->c + pair * width, each + g.places[pair] * width, width * sizeof(float));
  }
  free(each), free(g.runs);
}
