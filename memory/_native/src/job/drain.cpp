#include "job/drain.hpp"

namespace dm {

void Drain::wait(double seconds) { sleep_while(file_->table().hub.bell, bell_, seconds, true); }

std::vector<Drain::Load> Drain::take() {
  JobTable& table = file_->table();
  bell_ = table.hub.bell;
  std::vector<Load> loads;
  for (u32 row = 0; row < std::min<u32>(table.rows_used, JobTable::ROWS); ++row) {
    RowState state = table.rows[row].state;
    if (state != RowState::Live && state != RowState::Gone) continue;
    Area& area = areas_[row];
    if (!area && !(area = file_->map_area(row, true))) continue;
    Load load;
    load.count = area.channel().drain(load.events, load.notes);
    load.serial = area->serial;
    load.pid = area->pid ? area->pid : area->inner_pid;
    load.name = area->name.read();
    load.lost = area.channel().lost;
    load.is_last = state == RowState::Gone;
    loads.push_back(std::move(load));
    if (state != RowState::Gone) continue;
    advise({area.range().from + Area::HEAD, area.range().to}, MADV_REMOVE);
    areas_.erase(row);
    table.rows[row].state = RowState::Free;
  }
  return loads;
}

std::vector<Drain::Holding> Drain::heaps() const {
  constexpr std::int64_t MOST = 20, MOST_OF_BLOCKS = 10, LEAST_BYTES = 256 * KiB;
  std::vector<Holding> found;
  for (auto& [row, area] : areas_) {
    if (!area || area->has_left) continue;
    const HeapTable& table = area.channel().heap;
    std::vector<std::pair<u64, u32>> sizes;
    // A site falls below 0 if it frees blocks from before the table.
    for (u32 i = 0; i < std::min<u32>(table.count, HeapTable::SITES); ++i)
      if (std::int64_t bytes = table.sites[i].bytes; bytes >= LEAST_BYTES)
        sizes.emplace_back(bytes, i);
    std::sort(sizes.rbegin(), sizes.rend());
    std::int64_t room = MOST, room_for_blocks = MOST_OF_BLOCKS;
    for (auto [bytes, i] : sizes) {
      u64 start = table.sites[i].start, length = table.sites[i].length;
      bool has_room = (table.sites[i].is_of_blocks ? room_for_blocks : room)-- > 0;
      if (has_room && start + length <= HeapTable::TEXT_BYTES)
        found.push_back(
            {area->pid ? area->pid : area->inner_pid, {table.text + start, length}, bytes});
    }
  }
  return found;
}

void Drain::close() {
  JobTable& table = file_->table();
  table.hub.is_open = false;
  for (JobRow& row : table.rows) {
    RowState gone = RowState::Gone;
    if (row.state == gone) row.state.compare_exchange_strong(gone, RowState::Free);
  }
  areas_.clear();
}

}  // namespace dm
