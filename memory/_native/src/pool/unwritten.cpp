#include "pool/unwritten.hpp"

#include "pool/host_pages.hpp"
#include "pool/process.hpp"

namespace dm {

u64 unwritten_host_pages(std::vector<Range> runs) {
  HostPages::for_each_pool_range([&](Range range) { runs.push_back(range); });
  u64 total = 0, sampled = 0, resident = 0, pieces = 0;
  for (Range run : runs) total += run.size();
  u64 one_in = total / (2 * GiB) + 1;
  for (Range run : runs)
    for (u64 at = run.from; at < run.to; at += GRANULE, ++pieces) {
      // One of each few, at a position that no pattern in the blocks follows.
      if (pieces % one_in != hash_bits(pieces / one_in, 32) % one_in) continue;
      Range piece{at, std::min(at + GRANULE, run.to)};
      sampled += piece.size();
      resident += resident_part(piece);
    }
  if (sampled) resident = u64(double(resident) / double(sampled) * double(total));
  return minus(process.host_figures[0]->committed[HOST_PAGES], resident);
}

}  // namespace dm
