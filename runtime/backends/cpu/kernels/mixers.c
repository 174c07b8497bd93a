// Convolutions and recurrences over packed tokens, which A has.
//
// A table of rows follows the header. runtime/cache/spec.py has the layout of a row's slot.

typedef struct {
  float *slot;
  int32_t first, start, size;             // its first token's index and position, and its tokens
  int32_t logged, log_start, committed;   // as runtime/cache/states.py has them
} Row;

// ---- Convolutions. The weights follow the table as [taps, channels], and then any bias.

typedef struct { int32_t rows, layer, taps, ring, biased, silu; } Convolution;

static void convolve_channels(const void *context, long from, long to) {
  const Call *p = context;
  const Convolution c = *(const Convolution *)arguments_of(p);
  const Row *table = (const Row *)tables_of(p);
  const float *weights = (const float *)(table + c.rows);
  long channels = p->n, count = to - from;
  for (const Row *row = table; row < table + c.rows; row++) {
    float *ring = row->slot + c.layer * c.ring * channels + from;
    const float *x = p->a + row->first * p->lda + from;
    for (long at = 0; at < row->size; at++) {
      float *restrict out = p->c + (row->first + at) * p->ldc + from;
      for (long i = 0; i < count; i++) out[i] = c.biased ? weights[c.taps * channels + from + i] : 0;
      for (long tap = 0, source = at - c.taps + 1; tap < c.taps; tap++, source++) {
        if (row->start + source < 0) continue;
        const float *in = source < 0 ? ring + (row->start + source) % c.ring * channels
                                     : x + source * p->lda;
        for (long i = 0; i < count; i++) out[i] += in[i] * weights[tap * channels + from + i];
      }
      for (long i = 0; c.silu && i < count; i += LANES) {
        store_some(out + i, silu(load_some(out + i, count - i)), count - i);
      }
    }
    for (long at = row->size - MIN(row->size, c.ring); at < row->size; at++) {
      memcpy(ring + (row->start + at) % c.ring * channels, x + at * p->lda, count * sizeof(float));
    }
  }
}

static void convolve_job(const Call *p) { parallel(convolve_channels, p, p->n, 8 * WIDTH, 4 * (p->m + 4)); }

// ---- Recurrences. A token has q, and then the four inputs that are logged: k, v, decay and beta.

typedef struct { int32_t rows, layer, heads, key_heads, key_dim, log, delta, channel_decay; } Recurrence;

enum { INPUTS = 4, LINES = 8 };  // LINES lines of a state go through a row's tokens together

typedef struct {
  long size[INPUTS], in_token[INPUTS], in_slot[INPUTS], layer;
} Places;

static Places places_of(const Recurrence *r, long lines) {
  long keys = r->key_heads * r->key_dim, decays = r->heads * (r->channel_decay ? r->key_dim : 1);
  Places at = {{keys, lines, decays, r->heads}, {keys}, {lines * r->key_dim}};
  for (int i = 1; i < INPUTS; i++) {
    at.in_token[i] = at.in_token[i - 1] + at.size[i - 1];
    at.in_slot[i] = at.in_slot[i - 1] + r->log * at.size[i - 1];
  }
  at.layer = at.in_slot[INPUTS - 1] + r->log * r->heads;
  return at;
}

// Takes one line of a head's state through one token. Returns its output.
INLINE float step_line(const Recurrence *r, float *restrict s, const float *q, const float *k,
                       float v, const float *decay, float beta) {
  float known = 0, out = 0;
#pragma omp simd reduction(+ : known)
  for (int i = 0; i < r->key_dim; i++) {
    s[i] *= r->channel_decay ? decay[i] : decay[0];
    known += s[i] * k[i];
  }
  float change = beta * (r->delta ? v - known : v);
#pragma omp simd reduction(+ : out)
  for (int i = 0; i < r->key_dim; i++) {
    s[i] += change * k[i];
    out += s[i] * q[i];
  }
  return out;
}

// Each element of the output belongs to one line of one head's state.
static void recur_lines(const void *context, long from, long to) {
  const Call *p = context;
  const Recurrence r = *(const Recurrence *)arguments_of(p);
  const Places at = places_of(&r, p->n);
  const Row *table = (const Row *)tables_of(p);
  int value_dim = p->n / r.heads, sharing = r.heads / r.key_heads;
  float lines[LINES][r.key_dim];
  for (const Row *row = table; row < table + r.rows; row++) {
    float *state = row->slot + r.layer * at.layer;
    for (long first = from, count; first < to; first += count) {
      count = MIN(MIN(LINES, to - first), value_dim - first % value_dim);
      long head = first / value_dim, key = head / sharing * r.key_dim;
      size_t bytes = count * sizeof lines[0];
      if (row->start > row->logged) memcpy(lines, state + first * r.key_dim, bytes);
      else memset(lines, 0, bytes);
      for (long step = 0, own = -row->logged; own < row->size; step++, own++) {
        const float *token = p->a + (row->first + (own < 0 ? 0 : own)) * p->lda, *in[INPUTS];
        for (int i = 0; i < INPUTS; i++) {
          in[i] = own < 0 ? state + at.in_slot[i] + (row->log_start + step) % r.log * at.size[i]
                          : token + at.in_token[i];
        }
        const float *decay = in[2] + head * (r.channel_decay ? r.key_dim : 1);
        for (long i = 0; i < count; i++) {
          float out = step_line(&r, lines[i], token + key, in[0] + key, in[1][first + i], decay, in[3][head]);
          if (own >= 0) p->c[(row->first + own) * p->ldc + first + i] = out;
        }
        if (step + 1 == row->committed) memcpy(state + first * r.key_dim, lines, bytes);
      }
    }
  }
}

static void log_uncommitted(const Call *p) {
  const Recurrence r = *(const Recurrence *)arguments_of(p);
  const Places at = places_of(&r, p->n);
  const Row *table = (const Row *)tables_of(p);
  for (const Row *row = table; row < table + r.rows; row++) {
    long own = row->committed - MIN(row->committed, row->logged);
    for (long place = row->log_start + row->logged; own < row->size; own++, place++) {
      for (int i = 0; i < INPUTS; i++) {
        memcpy(row->slot + r.layer * at.layer + at.in_slot[i] + place % r.log * at.size[i],
               p->a + (row->first + own) * p->lda + at.in_token[i], at.size[i] * sizeof(float));
      }
    }
  }
}

static void recur_job(const Call *p) {
  parallel(recur_lines, p, p->n, WIDTH, 2.0 * (p->m + 4) * ((const Recurrence *)arguments_of(p))->key_dim);
  log_uncommitted(p);
}
