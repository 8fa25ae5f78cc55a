// Reads a set of numbers in Roaring's portable format (github.com/RoaringBitmap/RoaringFormatSpec), given as Base64.

const WITH_RUNS = 12347;
const [LONGEST_ARRAY, WITH_OFFSETS_FROM] = [4096, 4];

/** In order. */
export function membersOf(text) {
  const data = new DataView(Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0)).buffer);
  const short = (at) => data.getUint16(at, true);
  const hasBit = (at, bit) => data.getUint8(at + (bit >> 3)) & (1 << (bit & 7));
  const hasRuns = short(0) === WITH_RUNS;
  const containers = hasRuns ? short(2) + 1 : data.getUint32(4, true);
  const heads = hasRuns ? 4 + Math.ceil(containers / 8) : 8;
  const sizes = Array.from({ length: containers }, (_, number) => short(heads + 4 * number + 2) + 1);
  const members = new Uint32Array(sizes.reduce((total, size) => total + size, 0));
  let [at, found] = [heads + containers * (hasRuns && containers < WITH_OFFSETS_FROM ? 4 : 8), 0];
  sizes.forEach((size, number) => {
    const base = short(heads + 4 * number) * 65536;
    if (hasRuns && hasBit(4, number)) {
      const runs = short(at);
      at += 2;
      for (let run = 0; run < runs; run++, at += 4) {
        for (let low = short(at), last = low + short(at + 2); low <= last; low++) members[found++] = base + low;
      }
    } else if (size > LONGEST_ARRAY) {
      for (let low = 0; low < 65536; low++) if (hasBit(at, low)) members[found++] = base + low;
      at += 8192;
    } else for (let left = size; left > 0; left--, at += 2) members[found++] = base + short(at);
  });
  return members;
}
