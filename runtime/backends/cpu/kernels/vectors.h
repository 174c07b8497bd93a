// Vectors, and the few operations that differ between processors.
//
// The kernels are compiled on the machine that runs them, so its flags choose among these. Each
// operation's last version is plain C.

#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if defined(__AVX512BW__) && defined(__AVX512DQ__)
#define LANES 16
#define X86(name) _mm512_##name
#elif defined(__AVX2__) && defined(__F16C__)
#define LANES 8
#define X86(name) _mm256_##name
#else
#define LANES 4
#endif

#if LANES == 16 && defined(__AVX512VNNI__)
#define VNNI _mm512_dpbusd_epi32
#elif LANES == 8 && defined(__AVXVNNI__)
#define VNNI _mm256_dpbusd_avx_epi32
#endif

#ifdef X86
#include <immintrin.h>
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define PIECES(count, size) (((count) + (size)-1) / (size))
#define VECTOR(type, name) \
  typedef type name __attribute__((vector_size(4 * LANES), aligned(1), may_alias))

VECTOR(float, floats);
VECTOR(int32_t, ints);
VECTOR(uint32_t, words);
VECTOR(int16_t, shorts);
VECTOR(uint8_t, bytes);
VECTOR(long long, integers);  // as x86's intrinsics take them

// The registers hold sums for this many rows of two vectors each.
enum { ROWS = LANES == 16 ? 8 : 6, WIDTH = 2 * LANES };

const char *stepfuse_instructions(void) {
#ifdef VNNI
  return LANES == 16 ? "AVX-512 VNNI" : "AVX2 VNNI";
#else
  return LANES == 16 ? "AVX-512" : LANES == 8 ? "AVX2" : "plain C";
#endif
}

INLINE floats splat(float x) { return x - (floats){}; }

INLINE floats to_floats(ints x) { return __builtin_convertvector(x, floats); }

INLINE floats choose(ints where, floats yes, floats no) {
  return (floats)(((ints)yes & where) | ((ints)no & ~where));
}

// Gives `b` if either is NaN.
INLINE floats larger(floats a, floats b) {
#ifdef X86
  return X86(max_ps)(a, b);
#else
  return choose(a > b, a, b);
#endif
}

INLINE floats magnitude(floats x) { return (floats)((ints)x & INT32_MAX); }

INLINE float largest_lane(floats x) {
  float top = x[0];
  UNROLLED for (int lane = 1; lane < LANES; lane++) top = MAX(x[lane], top);
  return top;
}

INLINE float sum_of_lanes(floats x) {
  float sum = x[0];
  UNROLLED for (int lane = 1; lane < LANES; lane++) sum += x[lane];
  return sum;
}

INLINE floats widen_bfloat16(const uint16_t *from) {
  typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(1), may_alias));
#ifdef X86
  typedef long long packed __attribute__((vector_size(2 * LANES)));
  return (floats)((words)X86(cvtepu16_epi32)((packed)(*(const halves *)from)) << 16);
#else
  return (floats)(__builtin_convertvector(*(const halves *)from, words) << 16);
#endif
}

INLINE floats widen_float16(const uint16_t *from) {
#if LANES == 16
  return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)from));
#elif LANES == 8
  return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)from));
#else
  ints bits = (ints)widen_bfloat16(from), size = (bits & INT32_MAX) >> 3;
  floats value = choose(size < 1 << 23, to_floats(size) * 0x1p-37f, (floats)(size + (112 << 23)));
  return (floats)((ints)value | (bits & INT32_MIN) | ((size >= 31 << 23) & 255 << 23));
#endif
}

// Looks each byte up in a table of 16.
INLINE words look_up(const uint8_t *table, words indices) {
#if LANES == 16
  __m512i copies = _mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)table));
#elif LANES == 8
  __m256i copies = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)table));
#endif
#ifdef X86
  return (words)X86(shuffle_epi8)(copies, (integers)indices);
#else
  bytes found = (bytes)indices;
  for (int i = 0; i < 4 * LANES; i++) found[i] = table[found[i]];
  return (words)found;
#endif
}

// Adds up each lane's two 16-bit halves.
INLINE ints add_halves(ints x) {
#ifdef X86
  return (ints)X86(madd_epi16)((integers)x, X86(set1_epi16)(1));
#else
  return ((ints)((words)x << 16) >> 16) + (x >> 16);
#endif
}

// Adds the products of each lane's four unsigned bytes with four signed ones. Without VNNI, two
// neighbouring products must add up within 16 bits. If the whole `sums` will stay `small` enough for
// that too, they are kept in halves until `dot_result`.
INLINE ints dot(ints sums, words codes, int32_t four, int small) {
  ints others = (ints){} + four;
#ifdef VNNI
  return (ints)VNNI((integers)sums, (integers)codes, (integers)others);
#else
#ifdef X86
  shorts pairs = (shorts)X86(maddubs_epi16)((integers)codes, (integers)others);
#else
  shorts even = (shorts)((words)others << 8) >> 8, odd = (shorts)others >> 8;
  shorts pairs = (shorts)(codes & 0xff00ff) * even + (shorts)(codes >> 8 & 0xff00ff) * odd;
#endif
  if (small) sums = (ints)((shorts)sums + pairs);
  else sums += add_halves((ints)pairs);
#ifdef X86
  __asm__("" : "+v"(sums));  // or GCC regroups the additions, and runs out of registers
#endif
  return sums;
#endif
}

INLINE ints dot_result(ints sums, int small) {
#ifdef VNNI
  return sums;
#else
  if (small) return add_halves(sums);
  return sums;
#endif
}

// Writes `count` 32-bit elements of each of 8 rows as columns, `stride` elements apart.
INLINE void transpose(const float *const rows[8], long first, long count, float *to, long stride) {
  long i = 0;
#ifdef X86
  for (; i + 4 <= count; i += 4) {
    __m256 pairs[4];
    UNROLLED for (int r = 0; r < 4; r++) {
      __m256 low = _mm256_castps128_ps256(_mm_loadu_ps(rows[r] + first + i));
      pairs[r] = _mm256_insertf128_ps(low, _mm_loadu_ps(rows[r + 4] + first + i), 1);
    }
    __m256 a = _mm256_unpacklo_ps(pairs[0], pairs[1]), b = _mm256_unpacklo_ps(pairs[2], pairs[3]);
    __m256 c = _mm256_unpackhi_ps(pairs[0], pairs[1]), d = _mm256_unpackhi_ps(pairs[2], pairs[3]);
    _mm256_storeu_ps(to + i * stride, _mm256_shuffle_ps(a, b, 0x44));
    _mm256_storeu_ps(to + (i + 1) * stride, _mm256_shuffle_ps(a, b, 0xee));
    _mm256_storeu_ps(to + (i + 2) * stride, _mm256_shuffle_ps(c, d, 0x44));
    _mm256_storeu_ps(to + (i + 3) * stride, _mm256_shuffle_ps(c, d, 0xee));
  }
#endif
  for (; i < count; i++) {
    for (int r = 0; r < 8; r++) memcpy(to + i * stride + r, rows[r] + first + i, sizeof(float));
  }
}

INLINE floats exponential(floats x) {
  // exp(x) = 2^whole * exp(rest), with |rest| <= ln(2) / 2. Past 87 the exponent would overflow.
  floats y = -larger(splat(-87.f), -larger(splat(-87.f), x));  // in this order, a NaN stays
  floats rounded = y * 1.44269504f + 12582912.f, whole = rounded - 12582912.f;
  floats rest = y - whole * 0.693359375f + whole * 2.12194440e-4f, series = splat(1.f / 5040);
  const float terms[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f};
  UNROLLED for (int i = 0; i < 7; i++) series = series * rest + terms[i];
  return series * (floats)(((words)rounded + 127) << 23);
}

// The softmax weight of a score this far from the top. Far below, it is zero and no slow subnormal.
INLINE floats softmax_weight(floats gap) { return choose(gap < -60.f, (floats){}, exponential(gap)); }

INLINE floats silu(floats x) { return x / (1.f + exponential(-x)); }
