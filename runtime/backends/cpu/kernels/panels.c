// The layout of packed weights, and the ways into it and out of it.
//
// A panel holds two vectors of a layer's outputs, with one output in each lane, so a product needs no
// sum across lanes. It is little more than the transpose of MLX's 32-bit words. For each group of
// inputs it has any scales, any biases, and then the words.

// As panels.py numbers them. The first three are also the types of scales.
enum { FLOAT32, BFLOAT16, FLOAT16, CODES_8, CODES_4, CODES_2, MXFP4, FORMATS };

// The panels of each expert follow this. A linear layer counts as one expert.
typedef struct {
  uint64_t signature[2];
  int32_t job, format, outputs, inputs, experts;
  int32_t group, scale_format;
  int32_t activation;    // if there is one, a panel's vectors are a gate's and an up projection's
  const int32_t *rounds;  // whether products with codes now round their inputs to int8
  int64_t unused;
} Weights;

INLINE int is_coded(int format) { return format >= CODES_8; }

INLINE int bits_of(int format) { return (const int[]){32, 16, 16, 8, 4, 2, 4}[format]; }

INLINE long scale_vectors(const Weights *w) {
  return !is_coded(w->format) ? 0 : w->scale_format == FLOAT32 ? 4 : 2;
}

static long group_vectors(const Weights *w) { return scale_vectors(w) + w->group * bits_of(w->format) / 16; }

static long panel_vectors(const Weights *w) { return w->inputs / w->group * group_vectors(w); }

static int panel_outputs(const Weights *w) { return w->activation ? LANES : WIDTH; }

static long panel_count(const Weights *w) { return PIECES(w->outputs, panel_outputs(w)); }

static words *panel_at(const Weights *w, long expert, long panel) {
  return (words *)(w + 1) + (expert * panel_count(w) + panel) * panel_vectors(w);
}

long stepfuse_packed_bytes(const Weights *w) {
  return sizeof *w + w->experts * panel_count(w) * panel_vectors(w) * sizeof(words);
}

// Vectors 0 and 1 of a group are its scales, and 2 and 3 its biases.
INLINE floats scales_at(const words *group, int vector, int format) {
  if (format == FLOAT32) return (floats)group[vector];
  const uint16_t *halves = (const uint16_t *)group + vector * LANES;
  return format == BFLOAT16 ? widen_bfloat16(halves) : widen_float16(halves);
}

// Each byte of a word holds 8 / bits codes. This gives the `nth` of them, a byte for each.
INLINE words code_bytes(words word, int nth, int format) {
  // mxfp4's values are whole numbers of halves. These are 12 more, and the biases undo that.
  static const uint8_t MXFP4_VALUES[] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
  int bits = bits_of(format);
  words codes = word >> nth * bits & ((1u << bits) - 1) * 0x01010101;
  return format == MXFP4 ? look_up(MXFP4_VALUES, codes) : codes;
}

// On the first Zen, converting integers stalls multiplications, and subnormal floats cost nothing. So
// there a code's bits are multiplied as they are, which is 2^-149 times the code. The result is the same.
#ifdef __znver1__
enum { SUBNORMAL_CODES = 1 };
#else
enum { SUBNORMAL_CODES = 0 };
#endif
static const float INPUT_FACTOR = SUBNORMAL_CODES ? 0x1p90f : 1, SUM_FACTOR = SUBNORMAL_CODES ? 0x1p59f : 1;

// Most codes are left at their own bit of the word, which saves a shift. Inputs are scaled down to match.
INLINE int code_place(int nth, int format) {
  int bits = format == MXFP4 ? 8 : bits_of(format), place = nth * bits_of(format) / bits * bits;
  return place + bits > (SUBNORMAL_CODES ? 24 : 31) ? 0 : place;
}

// The `nth` code of a word, times 2^code_place.
INLINE ints codes_at(words word, int nth, int format) {
  int bits = bits_of(format), place = code_place(nth, format);
  if (format == MXFP4) word = code_bytes(word, nth % 2, format), nth /= 2, bits = 8;
  return (ints)(word >> (nth * bits - place) & ((1u << bits) - 1) << place);
}

// The `nth` weight or code in one of a `pair` of words.
INLINE floats weights_at(const words *pair, int vector, int nth, int format) {
  words word = pair[vector];
  if (format == FLOAT32) return (floats)word;
  if (format == BFLOAT16) return nth ? (floats)(word & 0xffff0000) : (floats)(word << 16);
  if (format == FLOAT16) return widen_float16((const uint16_t *)(pair + nth) + vector * LANES);
  return SUBNORMAL_CODES ? (floats)codes_at(word, nth, format) : to_floats(codes_at(word, nth, format));
}

// ---- Packing. One layer at a time fills its outputs. A last panel's spare lanes are never stored.

typedef struct {
  Weights *packed;
  const char *words, *scales, *biases;  // each [experts, outputs, ...]
  int32_t outputs, first_output;
  int32_t is_up;
  int32_t bits;  // as it is stored. Codes of 3, 5 or 6 bits take 4 or 8 here
} Packing;

static void widen_codes(const uint8_t *from, int stored, int bits, long count, uint8_t *to) {
  for (long i = 0; i < count / 8; i++) {
    uint64_t narrow = 0, wide = 0;
    for (int at = 0; at < stored; at++) narrow |= (uint64_t)*from++ << 8 * at;
    for (int at = 0; at < 8; at++) wide |= (narrow >> at * stored & ((1 << stored) - 1)) << at * bits;
    for (int at = 0; at < bits; at++) *to++ = wide >> 8 * at;
  }
}

// Packs `count` rows that are neighbours in a panel: 1, or 8 whose words need no change.
static void pack_rows(const Packing *p, long row, int count, words *group, int lane) {
  const Weights *w = p->packed;
  long bits = bits_of(w->format), groups = w->inputs / w->group, size = w->group * bits / 32;
  const float *rows[8];
  for (int r = 0; r < count; r++) rows[r] = (const float *)(p->words + (row + r) * w->inputs * p->bits / 8);
  float widened[p->bits == bits ? 1 : groups * size];
  if (p->bits != bits) widen_codes((const uint8_t *)rows[0], p->bits, bits, w->inputs, (uint8_t *)widened);
  if (p->bits != bits) rows[0] = widened;
  for (long at = 0; at < groups; at++, group += group_vectors(w)) {
    for (int r = 0; r < count && scale_vectors(w); r++) {
      long from = (row + r) * groups + at;
#define COPY_SCALES(type)                                      \
  ((type *)group)[lane + r] = ((const type *)p->scales)[from], \
  ((type *)group)[WIDTH + lane + r] = ((const type *)p->biases)[from]
      if (w->scale_format == FLOAT32) COPY_SCALES(uint32_t);
      else COPY_SCALES(uint16_t);
    }
    float *to = (float *)(group + scale_vectors(w));
    if (count == 8) {
      transpose(rows, at * size, size, to + lane, WIDTH);
    } else if (w->format == FLOAT16) {  // the processor widens halves only if they lie together
      for (long i = 0; i < w->inputs; i++) ((uint16_t *)to)[i * WIDTH + lane] = ((const uint16_t *)rows[0])[i];
    } else {
      for (long i = 0; i < size; i++) memcpy(to + i * WIDTH + lane, rows[0] + at * size + i, sizeof(float));
    }
  }
}

static void pack_range(const void *context, long from, long to) {
  const Packing *p = context;
  const Weights *w = p->packed;
  int width = panel_outputs(w), as_stored = w->format != FLOAT16 && p->bits == bits_of(w->format);
  for (long row = from, count; row < to; row += count) {
    long own = row % p->outputs, output = p->first_output + own, lane = output % width;
    count = as_stored && MIN(MIN(to - row, p->outputs - own), width - lane) >= 8 ? 8 : 1;
    pack_rows(p, row, count, panel_at(w, row / p->outputs, output / width), lane + p->is_up * LANES);
  }
}

void stepfuse_pack(const Packing *p) {
  parallel(pack_range, p, (long)p->packed->experts * p->outputs, WIDTH, p->packed->inputs);
}

// ---- Looking up. C gets the weights of the outputs that the table lists, as an embedding would.

INLINE void unpack_output(const Weights *w, long output, float *out, int format) {
  const words *at = panel_at(w, 0, output / WIDTH);
  int vector = output / LANES % 2, lane = output % LANES, each = 32 / bits_of(format);
  for (long done = 0; done < w->inputs; done += w->group) {
    float scale = is_coded(format) ? scales_at(at, vector, w->scale_format)[lane] : 1;
    float bias = is_coded(format) ? scales_at(at, 2 + vector, w->scale_format)[lane] : 0;
    at += scale_vectors(w);
    for (long i = 0; i < w->group; i += each, at += 2) {
      UNROLLED for (int nth = 0; nth < each; nth++) {
        if (!is_coded(format)) *out++ = weights_at(at, vector, nth, format)[lane];
        else *out++ = (codes_at(at[vector], nth, format)[lane] >> code_place(nth, format)) * scale + bias;
      }
    }
  }
}

#define FOR_EACH_FORMAT(DO) DO(FLOAT32) DO(BFLOAT16) DO(FLOAT16) FOR_EACH_CODE(DO)
#define FOR_EACH_CODE(DO) DO(CODES_8) DO(CODES_4) DO(CODES_2) DO(MXFP4)

static void look_up_rows(const void *context, long from, long to) {
  const Call *p = context;
  const Weights *w = ((const struct UNALIGNED { const Weights *weights; } *)arguments_of(p))->weights;
  for (long row = from; row < to; row++) {
    // A product must not read outside its weights, whatever token it is given.
    long output = MIN((uint32_t)tables_of(p)[row], w->outputs - 1u);
#define UNPACK(own) if (w->format == own) unpack_output(w, output, p->c + row * p->ldc, own);
    FOR_EACH_FORMAT(UNPACK)
  }
}
