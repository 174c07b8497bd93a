// Reaches memory by its address. MLX never sees these reads and writes.
//
// A block has `size` vectors of 16 bytes. The thread blocks with one x share a block.

// == addresses

const void* all[] = {ARRAYS};
for (int i = 0; i < sizeof(all) / 8; i++) out[i] = reinterpret_cast<size_t>(all[i]);

// == copy_out

const uint4* from = reinterpret_cast<const uint4*>(address_at(addresses + 2 * blockIdx.x));
uint4* to = reinterpret_cast<uint4*>(out) + size_t(blockIdx.x) * size;
for (int i = blockIdx.y * 256 + threadIdx.x; i < size; i += gridDim.y * 256) to[i] = from[i];

// == copy_in
// With a `step` of 0, every block gets the same content. An address of 0 is padding.

const uint4* from = reinterpret_cast<const uint4*>(content) + size_t(blockIdx.x) * step;
uint4* to = reinterpret_cast<uint4*>(address_at(addresses + 2 * blockIdx.x));
for (int i = blockIdx.y * 256 + threadIdx.x; to && i < size; i += gridDim.y * 256) to[i] = from[i];
done[0] = 1;

// == next_tokens
// `codes` has the address of the last samples, and then each token, or ~i for the ith of those. A
// sample begins a record of RECORD integers.

int at = blockIdx.x * 256 + threadIdx.x;
if (at >= count) return;
int code = codes[2 + at];
out[at] = code < 0 ? reinterpret_cast<const int*>(address_at(codes))[~code * RECORD] : code;

// == choose
// Sets some of `ints` by how many proposals the last samples accept, plus the `turn`. From `table` on,
// `ints` has the address of those samples, then `rows` rows, then `count` entries.
//
// A row has the index of its first sample, the place of its next token or -1, and `most` proposals. That
// token is the sample that ends its run, or after the first turn, its own among the `previous` turn's.
// An entry has a place, a row, and `width` values to choose from.

int at = blockIdx.x * 256 + threadIdx.x;
if (at >= count + rows) return;
const int* entry = ints + table + 2 + rows * (2 + most) + at * (2 + width);
const int* row = ints + table + 2 + (at < count ? entry[1] : at - count) * (2 + most);
const int* samples = reinterpret_cast<const int*>(address_at(ints + table)) + row[0] * RECORD;
int accepted = 0;
while (accepted < most && samples[accepted * RECORD] == row[2 + accepted]) accepted++;
if (at < count) ints[entry[0]] = entry[2 + accepted + turn];
else if (row[1] >= 0) ints[row[1]] = turn ? previous[(at - count) * RECORD] : samples[accepted * RECORD];
