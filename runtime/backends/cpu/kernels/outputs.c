// What a product is asked for, and how its sums become its outputs.

// Consecutive rows that go through one expert.
typedef struct { int32_t expert, first, rows; } Run;

typedef struct {
  const Weights *weights;
  const float *bias;  // [experts, outputs], with an activation's gate and up side by side. Or none
} Linear;

typedef struct {
  Linear layer;
  const float *x;
  const int32_t *sources;  // the row of x that each row of the result comes from, if not its own
  float *out;
  int halves;  // `out` gets the gate and the up projection side by side, and no activation
  const Run *runs;
  long run_count;
  int activation;  // for each output of a layer that isn't gated, or 0
  int adds;        // the results are added to what `out` has
  int rounds;
  char *prepared;
  long row_bytes;
} Product;

INLINE floats load_some(const float *from, long count) {
  floats some = {};
  count >= LANES ? memcpy(&some, from, sizeof some) : memcpy(&some, from, count * sizeof(float));
  return some;
}

INLINE void store_some(float *to, floats some, long count) {
  count >= LANES ? memcpy(to, &some, sizeof some) : memcpy(to, &some, count * sizeof(float));
}

// `count` and `second_count` are the outputs that each of a pair of vectors has room for.
INLINE void store_pairs(const Product *p, long expert, long row, long rows, long panel, const floats *pair,
                        long count, long second_count) {
  const Weights *w = p->layer.weights;
  int gate = w->activation, joins = gate && !p->halves, activation = p->activation, adds = p->adds;
  long n = w->outputs, first = panel * panel_outputs(w), gap = gate ? n : LANES, stride = p->halves ? 2 * n : n;
  floats biases[2] = {};
  if (p->layer.bias) {
    const float *bias = p->layer.bias + expert * (gate ? 2 * n : n) + first;
    biases[0] = load_some(bias, count), biases[1] = load_some(bias + gap, second_count);
  }
  for (float *out = p->out + row * stride + first; rows; rows--, out += stride, pair += 2) {
    floats a = pair[0] + biases[0], b = pair[1] + biases[1];
    if (activation) a = activate(a, splat(1), activation), b = activate(b, splat(1), activation);
    if (adds) a += load_some(out, count), b += load_some(out + gap, second_count);
    store_some(out, joins ? activate(a, b, gate) : a, count);
    if (!joins) store_some(out + gap, b, second_count);
  }
}

// Takes a pair of vectors for each of the rows.
static void store_sums(const Product *p, long expert, long row, long rows, long panel, const floats *sums) {
  const Weights *w = p->layer.weights;
  long count = w->outputs - panel * panel_outputs(w), second_count = w->activation ? count : MAX(count - LANES, 0);
  if (second_count >= LANES) store_pairs(p, expert, row, rows, panel, sums, LANES, LANES);
  else store_pairs(p, expert, row, rows, panel, sums, count, second_count);
}
