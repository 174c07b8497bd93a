// Encodes and decodes one head's key or value, as runtime/cache/codecs.py does.

// Its parts lie one after the other in a layer: the floats or the codes, any scales, and any biases.
typedef struct UNALIGNED {
  int32_t dim, bits, group;     // 32 bits are plain floats
  const float *levels, *signs;  // for TurboQuant, which has no biases
} Codec;

INLINE long code_size(const Codec *c) { return c->dim * c->bits / 8; }

INLINE long scale_count(const Codec *c) { return c->bits == 32 ? 0 : c->dim / c->group; }

INLINE long encoded_size(const Codec *c) { return code_size(c) + scale_count(c) * (c->levels ? 4 : 8); }

typedef struct {
  uint8_t *codes;
  float *scales, *biases;
} Encoded;

// The `nth` of the `count` vectors whose parts start at `first`.
INLINE Encoded encoded_at(const Codec *c, char *first, long count, long nth) {
  float *scales = (float *)(first + count * code_size(c)) + nth * scale_count(c);
  return (Encoded){(uint8_t *)first + nth * code_size(c), scales, scales + count * scale_count(c)};
}

// The orthonormal Hadamard transform, which is its own inverse.
static void hadamard(float *x, long dim) {
  for (long span = 1; span < dim; span *= 2) {
    for (long first = 0; first < dim; first += 2 * span) {
      for (long i = first; i < first + span; i++) {
        float a = x[i], b = x[i + span];
        x[i] = a + b, x[i + span] = a - b;
      }
    }
  }
  for (long i = 0; i < dim; i++) x[i] /= sqrtf(dim);
}

// MLX's rule: the edge that is further from zero is exact, and so is zero.
static void affine_codes(const Codec *c, const float *x, int32_t *codes, float *scale, float *bias) {
  float low = x[0], high = x[0], most = (1 << c->bits) - 1;
  for (int i = 1; i < c->group; i++) low = MIN(x[i], low), high = MAX(x[i], high);
  int from_low = fabsf(low) > fabsf(high);
  float edge = from_low ? low : high, step = MAX((high - low) / most, 1e-7f) * (from_low ? 1 : -1);
  float zero = rintf(edge / step);
  *scale = step = zero ? edge / zero : step, *bias = edge = zero ? edge : 0;
  for (int i = 0; i < c->group; i++) codes[i] = MIN(MAX(rintf((x[i] - edge) / step), 0.f), most);
}

static void turbo_codes(const Codec *c, const float *x, int32_t *codes, float *scale) {
  float squares = 0;
  for (int i = 0; i < c->group; i++) squares += x[i] * x[i];
  *scale = sqrtf(squares / c->group);
  for (int i = 0; i < c->group; i++) {
    float unit = x[i] / MAX(*scale, 1e-30f);
    int code = 0;
    for (int bit = 1 << (c->bits - 1); bit; bit /= 2) {
      code += bit * (unit >= (c->levels[code + bit - 1] + c->levels[code + bit]) / 2);
    }
    codes[i] = code;
  }
}

static void encode(const Codec *c, const float *x, Encoded to) {
  if (c->bits == 32) return (void)memcpy(to.codes, x, code_size(c));
  float turned[c->dim];
  int32_t codes[c->dim];
  for (int i = 0; c->levels && i < c->dim; i++) turned[i] = x[i] * c->signs[i];
  if (c->levels) hadamard(turned, c->dim);
  for (long group = 0, i = 0; i < c->dim; group++, i += c->group) {
    if (c->levels) turbo_codes(c, turned + i, codes + i, to.scales + group);
    else affine_codes(c, x + i, codes + i, to.scales + group, to.biases + group);
  }
  for (int i = 0; i < c->dim; i += 8) {  // eight codes fill `bits` bytes, lowest first
    uint64_t eight = 0;
    for (int at = 0; at < 8; at++) eight |= (uint64_t)codes[i + at] << at * c->bits;
    for (int at = 0; at < c->bits; at++) *to.codes++ = eight >> 8 * at;
  }
}

// Takes a weighted sum of decoded vectors back to the model's basis.
static void restore(const Codec *c, float *x) {
  if (c->levels) hadamard(x, c->dim);
  for (int i = 0; c->levels && i < c->dim; i++) x[i] *= c->signs[i];
}

typedef uint32_t eight_words __attribute__((vector_size(32)));
typedef int32_t eight_ints __attribute__((vector_size(32)));
typedef float eight_floats __attribute__((vector_size(32), aligned(1), may_alias));

// It may read a few bytes past the codes, where the scales lie.
INLINE void unpack_eight(const uint8_t *from, int bits, eight_ints *codes) {
#ifdef X86
  if (bits == 8) return (void)(*codes = (eight_ints)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)from)));
#endif
  uint32_t low, high;
  memcpy(&low, from, 4), memcpy(&high, from + bits / 2, 4);
  eight_words all = (eight_words){} + low, places = (eight_words){0, 1, 2, 3, 4, 5, 6, 7} * bits;
  if (bits > 4) all = (eight_words){low, low, low, low, high, high, high, high};
  if (bits > 4) places -= (eight_words){0, 0, 0, 0, 8, 8, 8, 8} * (bits / 2);
  *codes = (eight_ints)(all >> places & ((1 << bits) - 1));
}

// `first` has the first 16 of the levels.
INLINE void look_up_levels(const float *levels, const eight_floats first[2], int bits,
                           const eight_ints *codes, eight_floats *values) {
#ifdef X86
  __m256 low = _mm256_permutevar8x32_ps(first[0], (__m256i)*codes);
  __m256 high = _mm256_permutevar8x32_ps(first[1], (__m256i)*codes);
  if (bits <= 4) return (void)(*values = bits < 4 ? low : _mm256_blendv_ps(low, high, (__m256)(*codes << 28)));
#endif
  UNROLLED for (int at = 0; at < 8; at++) (*values)[at] = levels[(*codes)[at]];
}

INLINE void decode_bits(Codec c, Encoded from, long count, float *to, long stride, int bits) {
  eight_floats levels[2] = {};
  if (c.levels) memcpy(levels, c.levels, MIN(sizeof levels, sizeof(float) << bits));
  for (; count--; to += stride) {
    for (int first = 0; first < c.dim; first += c.group) {
      float scale = *from.scales++, bias = c.levels ? 0 : *from.biases++;
      for (int i = first; i < first + c.group; i += 8, from.codes += bits) {
        eight_ints codes;
        unpack_eight(from.codes, bits, &codes);
        eight_floats values = __builtin_convertvector(codes, eight_floats);
        if (c.levels) look_up_levels(c.levels, levels, bits, &codes, &values);
        *(eight_floats *)(to + i) = values * scale + bias;
      }
    }
  }
}

// Decodes `count` neighbouring vectors to rows that are `stride` apart.
static void decode(const Codec *c, Encoded from, long count, float *to, long stride) {
#define DECODE(own) case own: return decode_bits(*c, from, count, to, stride, own);
  switch (c->bits) { DECODE(2) DECODE(3) DECODE(4) DECODE(5) DECODE(6) DECODE(8) }
  for (long i = 0; i < count; i++) memcpy(to + i * stride, from.codes + i * code_size(c), code_size(c));
}
