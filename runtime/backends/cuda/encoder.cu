// A bidirectional encoder's attention over whole texts, which lie packed in `qkv`.

// == attend_whole
// A thread takes one query of one head. Its neighbours read the same keys at the same time.
// `spans` has each query's token, and the first and the end of the tokens that it sees.

using Eight = AlignedVector<T, 8>;
int query = blockIdx.x * blockDim.x + threadIdx.x, head = blockIdx.y;
if (query >= spans_shape[0]) return;
auto part = [&](int token, int which) {
  return reinterpret_cast<const Eight*>(qkv + ((size_t(token) * 3 + which) * H + head) * D);
};
float q[D], mixed[D], top = -3e38f, total = 0;
#pragma unroll
for (int at = 0; at < D / 8; at++) {
  Eight some = part(spans[3 * query], 0)[at];
#pragma unroll
  for (int i = 0; i < 8; i++) q[8 * at + i] = float(some[i]) * SCALE, mixed[8 * at + i] = 0;
}
for (int key = spans[3 * query + 1], end = spans[3 * query + 2]; key < end; key++) {
  float sums[4] = {};
#pragma unroll
  for (int at = 0; at < D / 8; at++) {
    Eight some = part(key, 1)[at];
#pragma unroll
    for (int i = 0; i < 8; i++) sums[i % 4] += q[8 * at + i] * float(some[i]);
  }
  float score = sums[0] + sums[1] + sums[2] + sums[3];
  if (score > top) {
    float factor = __expf(top - score);
#pragma unroll
    for (int i = 0; i < D; i++) mixed[i] *= factor;
    total *= factor, top = score;
  }
  float weight = __expf(score - top);
  total += weight;
#pragma unroll
  for (int at = 0; at < D / 8; at++) {
    Eight some = part(key, 2)[at];
#pragma unroll
    for (int i = 0; i < 8; i++) mixed[8 * at + i] += weight * float(some[i]);
  }
}
#pragma unroll
for (int at = 0; at < D / 8; at++) {
  Eight some;
#pragma unroll
  for (int i = 0; i < 8; i++) some[i] = T(mixed[8 * at + i] / total);
  reinterpret_cast<Eight*>(out + (size_t(query) * H + head) * D)[at] = some;
}
